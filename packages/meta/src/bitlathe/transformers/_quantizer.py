"""The hooks that `from_pretrained` and `save_pretrained` call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from bitlathe._base.transformers_internals import WeightRenaming, has_adapter
from bitlathe._checkpoint.description import describe
from bitlathe._checkpoint.files import METHOD
from bitlathe._checkpoint.pieces import plain_tensors
from bitlathe._checkpoint.state import stored_piece, unique_state
from bitlathe._decoder.attach import detach, unfused
from bitlathe._families.rescaling import as_trained
from bitlathe.nn._slots import restoring_floats
from bitlathe.nn._tensor import QuantizedTensor
from bitlathe.transformers._config import BitlatheConfig
from bitlathe.transformers._loading import FromFloats, FromStored, Loading
from bitlathe.transformers._marks import MARKS, finish_marking, unmark


@register_quantizer(METHOD)
class BitlatheQuantizer(HfQuantizer):
    quantization_config: BitlatheConfig
    _loading: Loading | None = None
    """Only during `from_pretrained`."""
    _model: Callable[[], torch.nn.Module] = torch.nn.Module
    """Gives the model's children. Holding the model itself would make a cycle."""

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        # The second call is the only place where transformers shows what "auto" came to.
        if self._loading is not None:
            self._loading.device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "transformers cannot shard bitlathe's weights; use bitlathe.distributed.load"
            )
        files = [Path(file) for file in kwargs.get("checkpoint_files") or ()]
        config, device_map = self.quantization_config, kwargs.get("device_map")
        if self.pre_quantized:
            self._loading = FromStored(model, config, files, device_map)
        else:
            self._loading = FromFloats(model, config, files)
        self._loading.device_map = device_map
        # A stored weight takes the path of a float one: its header is handed to our operation,
        # which reads the other tensors itself. transformers would read them all ahead.
        self.pre_quantized = False

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if not isinstance(self._loading, FromStored):
            return weight_conversions
        # Our files hold tensors as the model does, though perhaps under an older release's names.
        rules = weight_conversions if self._loading.match.is_renamed else []
        return [rule for rule in rules if isinstance(rule, WeightRenaming)]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._loading is not None and param_name in self._loading.headers

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if self._loading is None or param_name not in self._loading.headers:
            return param.element_size()
        return self._loading.headers[param_name].on_meta().nbytes / max(1, param.numel())

    def get_quantize_ops(self) -> Loading | None:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loading, self._loading, self.pre_quantized = self._loading, None, True
        assert loading is not None
        loading.finish(model)
        self.quantization_config._exceptions = None
        finish_marking(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if has_adapter(model):  # only the adapter is saved
            return model.state_dict(keep_vars=True), {}
        with as_trained(model):
            state, _ = unique_state(model)
        config = self.quantization_config
        description = describe(state, (config.bits, config.group_size))
        config._exceptions = description["exceptions"]
        config._format_version = description["format_version"]
        model.config.quantization_config = config
        return plain_tensors(stored_piece(*item) for item in state.items()), {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        with restoring_floats(model):
            unmark(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Only `Trainer` asks, when it is given the model."""
        model = self._model()
        has_peft = any(type(module).__module__.startswith("peft.") for module in model.modules())
        trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
        if trained and not has_peft and not any(isinstance(t, QuantizedTensor) for t in trained):
            warnings.warn(
                "this model's quantized weights are frozen and it has no adapter, so only its "
                "float parameters, such as norms, will train; add a PEFT adapter, or call "
                "bitlathe.dequantize(model)",
                stacklevel=4,
            )
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def mark(model: Any, settings: Mapping[str, Any] | None, undo: ExitStack) -> None:
    settings = settings or describe(model.state_dict(keep_vars=True), None)
    config = BitlatheConfig.from_dict(settings)
    config._exceptions = None
    for owner, names in ((model, MARKS), (model.config, ["quantization_config"])):
        for name in names:
            if name in vars(owner):
                undo.callback(vars(owner).__setitem__, name, vars(owner)[name])
            else:
                undo.callback(vars(owner).pop, name, None)
    for module in unfused(model):
        undo.callback(detach, module)
    model.config.quantization_config = config
    model.hf_quantizer = BitlatheQuantizer(config)
    finish_marking(model)
