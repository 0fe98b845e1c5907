"""The attributes by which transformers knows that a model is quantized."""

from __future__ import annotations

from typing import Any

from torch import nn

from bitlathe._base.transformers_internals import SAVING_RULES, group_experts
from bitlathe._checkpoint.files import METHOD
from bitlathe._decoder.attach import attach, detach
from bitlathe.nn._slots import model_bytes
from bitlathe.transformers._config import BitlatheConfig

MARKS = ("hf_quantizer", "quantization_method", "get_memory_footprint", *SAVING_RULES)


class _Footprint:
    """`get_memory_footprint`, which would count floats. It makes no cycle through the model."""

    def __init__(self, model: nn.Module) -> None:
        self.contents = {k: vars(model)[k] for k in ("_modules", "_parameters", "_buffers")}

    def __call__(self, return_buffers: bool = True) -> int:
        model = self.view()
        unwanted = 0 if return_buffers else sum(buffer.nbytes for buffer in model.buffers())
        return model_bytes(model) - unwanted

    def view(self) -> nn.Module:
        """A module with the model's children and tensors."""
        model = nn.Module()
        vars(model).update(self.contents)
        return model


def asked_settings(model: Any) -> dict[str, Any]:
    """Those that a model was quantized with, if it remembers them."""
    config = getattr(model.config, "quantization_config", None)
    return config.to_dict() if isinstance(config, BitlatheConfig) else {}


def finish_marking(model: Any) -> None:
    model.quantization_method = METHOD
    model.get_memory_footprint = footprint = _Footprint(model)
    model.hf_quantizer._model = footprint.view
    # They are rules for floats: they would split fused experts, or leave a weight's header out.
    vars(model).update({name: [] for name in SAVING_RULES})
    # It only makes transformers refuse half() and float(), which work.
    vars(model).pop("is_quantized", None)
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "config"):
            group_experts(module.config)
    attach(model)


def unmark(model: nn.Module) -> None:
    detach(model)
    for module in model.modules():
        if vars(module).get("quantization_method") == METHOD:
            for name in MARKS:
                vars(module).pop(name, None)
            vars(module.config).pop("quantization_config", None)
