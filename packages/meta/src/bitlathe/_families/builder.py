"""Builds a program out of a model's linear layers, with their adapters."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe._backends.choice import decide
from bitlathe._base.modes import PLAIN_TYPES
from bitlathe._families.guard import Declined, Guard
from bitlathe._weight.matrix import Matrix
from bitlathe.nn._layers import Linear, float_class
from bitlathe.nn._tensor import QuantizedTensor
from bitlathe_core import decoder as ops
from bitlathe_core.contract import LinearCall
from bitlathe_core.decoder import Columns, Projection
from bitlathe_core.format import FLOAT_DTYPES, WeightInfo

_ALIGNMENT = 16  # columns in a cache line


class Builder:
    """The program takes its device and its dtype from the module's first matrix."""

    def __init__(self, guard: Guard, module: nn.Module) -> None:
        weight = _first_weight(guard, module)
        if weight.dtype not in FLOAT_DTYPES:
            raise Declined(f"the model computes in {weight.dtype}")
        self.guard, self.device, self.dtype = guard, weight.device, weight.dtype
        self.first_width: int = weight.shape[-1]
        self.layers: list[ops.LayerState] = []
        self.operations: list[ops.Operation] = []
        self.exact = False
        self.backends: dict[WeightInfo, str] = {}
        """That of `linear`, for each kind of weight."""
        self._columns: dict[tuple[str, int], Columns] = {}
        self._end = 0

    def columns(self, name: str, width: int) -> Columns:
        """Each layer gets the same columns for a name, so the matrix stays small."""
        if (name, width) not in self._columns:
            self._columns[name, width] = Columns(self._end, width)
            self._end += -(-width // _ALIGNMENT) * _ALIGNMENT
        return self._columns[name, width]

    def add(self, operation: ops.Operation) -> None:
        self.operations.append(operation)

    def add_layer(self, state: ops.LayerState) -> int:
        """Returns its index in the cache."""
        self.layers.append(state)
        return len(self.layers) - 1

    def outputs(self, parent: nn.Module, name: str) -> int:
        """The width of a linear child's output."""
        layer = self.guard.child(parent, name)
        layer = self.guard.child(layer, "base_layer") if _is_lora(layer) else layer
        return self._projection(layer, Columns(0, 0), Columns(0, 0)).weight.shape[0]

    def project(
        self, parent: nn.Module, x: Columns, *, add: float | None = None, **outs: Columns
    ) -> None:
        """Applies the named linear children to x. It writes each result, or adds it `add` times."""
        bases, downs, ranks = [], [], count()
        ups: dict[int, list[Projection]] = {}
        for name, out in outs.items():
            layer = self.guard.replaced(parent, name)
            if _is_lora(layer):
                for turn, (a, b, scaling) in enumerate(self._adapters(layer)):
                    down = self._projection(a, x, x, any_dtype=True)
                    low = self.columns(f"rank {next(ranks)}", down.weight.shape[0])
                    downs.append(down._replace(out=low))
                    up = self._projection(b, low, out, any_dtype=True)
                    ups.setdefault(turn, []).append(
                        up._replace(factor=scaling * (1 if add is None else add))
                    )
                layer = self.guard.replaced(layer, "base_layer")
            bases.append(self._projection(layer, x, out)._replace(factor=add))
        for projections in (bases + downs, *ups.values()):
            self.add(ops.Project(tuple(projections)))

    def embed(self, parent: nn.Module, name: str, out: Columns) -> None:
        """A plain embedding, or one of transformers' that multiplies by its `embed_scale`."""
        guard, table = self.guard, self.guard.replaced(parent, name)
        kind = float_class(type(table))
        is_scaled = full_name(kind).startswith("transformers.models.") and (
            kind.__name__.endswith("ScaledWordEmbedding")
        )
        if not (is_scaled or kind is nn.Embedding) or guard.get(table, "max_norm") is not None:
            raise guard.decline(table, f"is a {full_name(kind)}, not a plain Embedding")
        self.add(ops.Embed(out, self.weights(table, "weight")[0]))
        if is_scaled:
            self.add(ops.Scale(out, out, weight=self.vector(table, "embed_scale").view(1)))

    def head(self, parent: nn.Module, name: str, x: Columns) -> ops.Head:
        layer = self._projection(self.guard.replaced(parent, name), x, x)
        return ops.Head(x, layer.weight, layer.bias)

    def vector(self, module: nn.Module, name: str) -> Tensor:
        """A small parameter or buffer, which a model of 16 bits may keep in float32."""
        return self.floats(module, name, any_dtype=True).detach()

    def bias(self, module: nn.Module) -> Tensor | None:
        return None if self.guard.tensor(module, "bias") is None else self.vector(module, "bias")

    def floats(self, module: nn.Module, name: str, any_dtype: bool = False) -> Tensor:
        tensor: Tensor = self.guard.tensor(module, name)
        if self.guard.read(type, tensor) not in PLAIN_TYPES or tensor.layout != torch.strided:
            raise self.guard.decline(module, f"has a {name} of type {type(tensor).__name__}")
        self.guard.memory(tensor)
        self._check_place(module, tensor.device, self.dtype if any_dtype else tensor.dtype)
        if tensor.is_neg() or not self.guard.read(Tensor.is_contiguous, tensor):
            raise self.guard.decline(module, f"has a {name} that is not contiguous")
        return tensor

    def weights(
        self, module: nn.Module, name: str, any_dtype: bool = False, transposed: bool = False
    ) -> list[ops.Weight]:
        """The [N, K] matrices of a parameter: one, or one for each expert."""
        guard, tensor = self.guard, self.guard.tensor(module, name)
        if type(tensor) is not QuantizedTensor:
            tensor = self.floats(module, name, any_dtype)
            if transposed:
                raise guard.decline(module, f"has a transposed {name} that is not quantized")
            return list(tensor.detach()) if tensor.ndim == 3 else [tensor]
        # Whatever changes a quantized tensor gives it new attributes.
        guard.read(vars, tensor)
        if tensor._transposed != transposed:
            raise guard.decline(module, f"has a transposed {name}")
        self._check_place(module, tensor.quantized.device, tensor._dtype)
        self.exact |= tensor._exact
        matrices = tensor.quantized._matrices
        # Sharing a weight with another process moves all of it, so one expert stands for the rest.
        for part in matrices[0].tensors:
            guard.memory(part)
        return list(map(self._quantized, matrices))

    def _quantized(self, matrix: Matrix) -> ops.Quantized:
        if matrix.info not in self.backends:
            call = LinearCall(self.device, self.dtype, 1, matrix.info, self.exact)
            self.backends[matrix.info] = decide(call).backend
        return ops.Quantized(matrix.info, matrix.layout, matrix.parts, matrix.perm)

    def _check_place(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        if (device, dtype) != (self.device, self.dtype):
            raise self.guard.decline(
                module, f"is {dtype} on {device}, and the rest is {self.dtype} on {self.device}"
            )

    def _projection(
        self, layer: nn.Module, x: Columns, out: Columns, any_dtype: bool = False
    ) -> Projection:
        if type(layer) not in (Linear, nn.Linear):
            raise self.guard.decline(layer, f"is a {full_name(type(layer))}, not a Linear")
        has_bias = self.guard.tensor(layer, "bias") is not None
        bias = self.floats(layer, "bias", any_dtype) if has_bias else None
        return Projection(x, out, self.weights(layer, "weight", any_dtype)[0], bias)

    def _adapters(self, layer: Any) -> Iterator[tuple[nn.Module, nn.Module, float]]:
        """The two factors and the scaling of each adapter that peft's LoRA layer would apply."""
        guard = self.guard
        for name in ("_active_adapter", "merged_adapters", "scaling"):
            guard.settings(guard.get(layer, name))
        if guard.get(layer, "_disable_adapters") and layer.merged:
            raise guard.decline(layer, "has yet to unmerge its adapter")
        if layer.disable_adapters or layer.merged:
            return
        a, b, dropouts = (guard.child(layer, f"lora_{name}") for name in ("A", "B", "dropout"))
        for name in layer.active_adapters:
            if not guard.read(dict.__contains__, guard.get(a, "_modules"), name):
                continue
            if guard.read(dict.get, guard.get(layer, "lora_variant"), name) is not None:
                raise guard.decline(layer, "has a variant of LoRA, such as DoRA")
            self.no_dropout(dropouts, name)
            yield guard.replaced(a, name), guard.replaced(b, name), float(layer.scaling[name])

    def no_dropout(self, parent: nn.Module, name: str) -> None:
        guard, child = self.guard, self.guard.replaced(parent, name)
        if type(child) is not nn.Identity and (
            type(child) is not nn.Dropout
            or (guard.get(child, "p") and guard.get(child, "training"))
        ):
            raise guard.decline(child, "drops values; call model.eval()")


def _first_weight(guard: Guard, module: nn.Module) -> Any:
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters()}
    if not shapes:
        raise Declined("it has no parameters")
    *path, name = max(shapes, key=lambda name: shapes[name] > 1).split(".")
    for child in path:
        module = guard.child(module, child)
    weight = guard.tensor(module, name)
    if guard.read(type, weight) is QuantizedTensor:
        guard.read(vars, weight)
    else:
        guard.memory(weight)
    return weight


def _is_lora(layer: nn.Module) -> bool:
    return type(layer) is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
