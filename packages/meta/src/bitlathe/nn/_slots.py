"""The places where a model holds its parameters, and putting quantized or float ones there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitlathe.nn._layers import float_class, is_conv1d, quantized_class
from bitlathe.nn._offload import is_offloaded
from bitlathe.nn._tensor import QuantizedTensor


class Slot(NamedTuple):
    """A place where a model holds a parameter or a buffer."""

    module: nn.Module
    attribute: str
    key: str
    """As in a state dict."""

    @property
    def name(self) -> str:
        """As in a report: the layer's name, or the parameter's where a module has several."""
        return self.key.rpartition(".")[0] if self.attribute == "weight" else self.key

    @property
    def holder(self) -> dict[str, Any]:
        module = self.module
        return module._parameters if self.attribute in module._parameters else module._buffers

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.holder[self.attribute]
        return tensor


def slots(model: nn.Module, *, buffers: bool = False) -> Iterator[Slot]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (
            module._parameters | (module._buffers if buffers else {})
        ).items():
            if tensor is not None:
                yield Slot(module, attribute, f"{prefix}.{attribute}".lstrip("."))


def install(slot: Slot, parameter: Tensor) -> None:
    slot.holder[slot.attribute] = parameter
    if isinstance(parameter, QuantizedTensor):
        slot.module.__class__ = quantized_class(type(slot.module))


@contextmanager
def replacing(changes: Iterable[tuple[Slot, Tensor]]) -> Iterator[ExitStack]:
    """Puts parameters in their slots. They are taken out again if the block does not finish."""
    with ExitStack() as undo:
        for slot, parameter in changes:
            undo.callback(setattr, slot.module, "__class__", type(slot.module))
            undo.callback(slot.holder.__setitem__, slot.attribute, slot.tensor)
            install(slot, parameter)
        yield undo
        undo.pop_all()


@contextmanager
def restoring_floats(model: nn.Module) -> Iterator[None]:
    """Dequantizes every parameter. That is undone if the block does not finish."""
    floats: dict[int, Tensor] = {}
    changes = []
    for slot in slots(model):
        if isinstance(tensor := slot.tensor, QuantizedTensor):
            if is_offloaded(slot.module):
                raise ValueError(f"dequantize: {slot.key} is offloaded; load it with no device_map")
            if id(tensor) not in floats:
                with torch.inference_mode(False):
                    floats[id(tensor)] = nn.Parameter(tensor.dequantize())
            changes.append((slot, floats[id(tensor)]))
    with replacing(changes):
        for module in model.modules():
            module.__class__ = float_class(type(module))
        yield


def model_bytes(model: nn.Module) -> int:
    return sum(
        tensor.quantized.nbytes
        if isinstance(tensor, QuantizedTensor)
        else tensor.numel() * tensor.element_size()
        for tensor in (*model.parameters(), *model.buffers())
        if not nn.parameter.is_lazy(tensor)
    )


def is_transposed(slot: Slot) -> bool:
    """Whether the module holds this weight as [K, N] or [E, K, N]."""
    kind = float_class(type(slot.module))
    if slot.tensor.ndim == 2:
        return is_conv1d(kind)
    # Where experts do not say, their shapes do: [E, K, 2 * width] goes with [E, width, K].
    joined, down = (slot.module._parameters.get(f"{part}_proj") for part in ("gate_up", "down"))
    by_shape = joined is not None and down is not None and joined.shape[-1] == 2 * down.shape[-2]
    return bool(getattr(slot.module, "is_transposed", by_shape))
