"""Tensor parallelism for quantized linear layers, on torch.distributed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, parallel
from torch.distributed.tensor.parallel import ParallelStyle

from bitlathe._checkpoint.location import Source
from bitlathe._checkpoint.shards import Shard, cut, shard_header
from bitlathe._formats.opening import open_checkpoint
from bitlathe._models.loading import check_arguments, fill
from bitlathe.nn._layers import Linear
from bitlathe.nn._slots import slots
from bitlathe.nn._state import Header
from bitlathe.nn._tensor import QuantizedTensor
from bitlathe.nn._tensor.writes import replace_in_place

__all__ = ["ColwiseParallel", "RowwiseParallel", "load"]


class _ShardedLinear(Linear):
    """One rank's part of a linear layer. It holds ordinary tensors, not DTensors."""

    _shard: Shard
    _mesh: DeviceMesh
    _style: _Style

    def forward(self, input: Tensor) -> Tensor:
        style, last = self._style, dt.Shard(input.ndim - 1)
        if self._shard.dim == 0:
            x = self._gather(input).redistribute(placements=[Replicate()])
            # Each rank's outputs give only part of the gradient of the whole input.
            local = super().forward(x.to_local(grad_placements=[Partial()]))
            output = self._join(local, last, (*x.shape[:-1], self.out_features))
        else:
            x = self._gather(input).redistribute(placements=[last])
            local = nn.functional.linear(x.to_local(), self.weight)
            output = self._join(local, Partial(), local.shape)
            if self.bias is not None:  # once, after the sum
                bias = self._join(self.bias.to(local.dtype), Replicate(), self.bias.shape)
                output = cast(DTensor, output.redistribute(placements=[Replicate()]) + bias)
        output = output.redistribute(placements=[_resolve(style.output_layouts, output.ndim)])
        return output.to_local() if style.use_local_output else output

    def _gather(self, x: Tensor) -> DTensor:
        if isinstance(x, DTensor):
            return x
        layout = _resolve(self._style.input_layouts, x.ndim)
        if layout == dt.Shard(x.ndim - 1):  # the ranks' parts may differ in size
            return self._join(x, layout, (*x.shape[:-1], self.in_features))
        return DTensor.from_local(x, self._mesh, [layout], run_check=False)

    def _join(self, local: Tensor, layout: Placement, shape: tuple[int, ...]) -> DTensor:
        size, stride = torch.Size(shape), torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            local.contiguous(), self._mesh, [layout], shape=size, stride=stride
        )


def _resolve(layout: Placement, ndim: int) -> Placement:
    return dt.Shard(layout.dim % ndim) if isinstance(layout, dt.Shard) else layout


class _Style(ParallelStyle):
    _dim: ClassVar[int]
    _float_style: ClassVar[Any]

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__()
        whole, split = Replicate(), dt.Shard(-1)
        self.input_layouts = input_layouts or (split if self._dim else whole)
        self.output_layouts = output_layouts or (whole if self._dim else split)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        name, weight = type(self).__name__, getattr(module, "weight", None)
        if not isinstance(weight, QuantizedTensor):
            return self._apply_to_float(module, device_mesh)
        if type(module) is not Linear:
            raise TypeError(
                f"{name} shards a whole bitlathe.nn.Linear, got a quantized "
                f"{type(module).__name__}; leave it out of the plan"
            )
        # Every rank checks every shard, so that they all raise or none does.
        total, ranks = weight.shape[self._dim], device_mesh.size()
        step = -(-total // ranks)  # as torch.chunk, and so as DTensor
        edges = [min(rank * step, total) for rank in range(ranks + 1)]
        shards = [Shard(self._dim, edges[rank], edges[rank + 1]) for rank in range(ranks)]
        headers = [shard_header(name, Header.of(weight), shard) for shard in shards]
        rank = device_mesh.get_local_rank()
        shard = shards[rank]
        if weight.is_meta:
            part = headers[rank].on_meta()
        else:
            stored, perm = weight.quantized._stored(), weight.quantized.perm
            stored = cut(name, Header.of(weight), stored, perm, shard)
            part = headers[rank].weight(name, stored, perm).to(device_mesh.device_type)
        module.weight = weight._like(part)._as_parameter()
        if module.bias is not None:
            bias = module.bias if self._dim else module.bias[shard.start : shard.stop]
            device = "meta" if bias.is_meta else device_mesh.device_type
            module.bias = nn.Parameter(
                bias.detach().to(device, copy=True), module.bias.requires_grad
            )
        module.__class__ = _ShardedLinear
        vars(module).update(_shard=shard, _mesh=device_mesh, _style=self)
        return module

    def _apply_to_float(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        style = self._float_style(
            input_layouts=self.input_layouts,
            output_layouts=self.output_layouts,
            use_local_output=self.use_local_output,
        )
        source = self.src_data_rank
        return parallel.parallelize_module(module, device_mesh, style, src_data_rank=source)


class ColwiseParallel(_Style):
    """torch's style of this name, for quantized layers too: each rank computes some outputs."""

    _dim, _float_style = 0, parallel.ColwiseParallel


class RowwiseParallel(_Style):
    """torch's style of this name, for quantized layers too: each rank takes some inputs."""

    _dim, _float_style = 1, parallel.RowwiseParallel


def load(
    source: Source,
    mesh: DeviceMesh,
    plan: Mapping[str, ParallelStyle],
    *,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    into: nn.Module | None = None,
    exact: bool = False,
) -> Any:
    """`bitlathe.load` and then `parallelize_module`, with each rank holding only its shards."""
    name = "distributed.load"
    device = check_arguments(name, mesh.device_type, dtype, into, exact)
    opened = open_checkpoint(source, revision, None)
    model, match = fill(name, opened, into, device, dtype, exact, weights_on_meta=True)
    parallel.parallelize_module(model, mesh, dict(plan))
    for slot in slots(model):
        if isinstance(tensor := slot.tensor, QuantizedTensor) and tensor.is_meta:
            shard = getattr(slot.module, "_shard", None)
            weight = match.weight(match.sources[slot.key], device, shard)
            replace_in_place(tensor, tensor._like(weight))
    return model
