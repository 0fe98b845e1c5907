"""RWKV, which divides some of its weights as it starts inference."""

from __future__ import annotations

from typing import Any


def undo_rescaling(model: Any) -> None:
    """RWKV divides some weights as it starts inference, and would do so again once loaded."""
    for module in model.modules():
        if vars(module).get("layers_are_rescaled"):
            was_training, module.training = module.training, True
            module._rescale_layers()
            module.training = was_training
