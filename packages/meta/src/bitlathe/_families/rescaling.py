"""Models that rescale their own weights. RWKV divides some by powers of two as it starts inference.

It does so again once it is loaded, so it is saved with the weights that it has in training.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from bitlathe.nn._slots import Slot, replacing
from bitlathe.nn._tensor import QuantizedTensor


def undo_rescaling(model: nn.Module) -> None:
    for module in _rescaled(model):
        was_training, module.training = module.training, True
        module._rescale_layers()  # type: ignore[operator]
        module.training = was_training


@contextmanager
def as_trained(model: nn.Module) -> Iterator[None]:
    """Within the block, the model holds copies of those weights, which are not divided."""
    rescaled = _rescaled(model)
    layers = [
        layer
        for module in rescaled
        for name, layer in module.named_modules()
        if name.endswith((".attention.output", ".feed_forward.value"))
    ]
    slots = [Slot(layer, "weight", "") for layer in layers]
    with replacing([(slot, _copy(slot.tensor)) for slot in slots]) as undo, undo:
        for module in rescaled:
            undo.callback(setattr, module, "layers_are_rescaled", True)
        undo_rescaling(model)
        yield


def _rescaled(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if vars(module).get("layers_are_rescaled")]


@torch.inference_mode(False)
def _copy(weight: torch.Tensor) -> nn.Parameter:
    if isinstance(weight, QuantizedTensor):
        return weight._like()._as_parameter()
    return nn.Parameter(weight.detach().clone(), requires_grad=False)
