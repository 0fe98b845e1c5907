"""Every name of transformers that this package uses and that its documentation does not promise.

tests/internals/test_transformers_names.py names each. This module may be imported while
transformers is still importing `modeling_utils`, so it must not import that.
"""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import initialization
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations.accelerate import get_device
from transformers.tokenization_utils_base import generate_merges

__all__ = [
    "ConversionOps",
    "WeightConverter",
    "WeightRenaming",
    "dot_natural_key",
    "generate_merges",
    "get_device",
    "get_layer_types_and_kwargs",
    "get_model_conversion_mapping",
    "rename_source_key",
]

BUILDING = threading.RLock()
"""To build a model, transformers swaps the process's default dtype and patches functions."""

SAVING_RULES = ("_weight_conversions", "_keys_to_ignore_on_save")
"""The attributes by which `save_pretrained` rearranges tensors, and leaves some out."""


def parse_config(kind: Any, content: dict[str, Any]) -> Any:
    return kind.config_class.from_dict(kind.config_class._decode_special_floats(content))


def build_on_meta(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """The model with no values, and with the dtypes that `from_pretrained` would give it."""
    with BUILDING, torch.device("meta"), initialization.meta_device_safe_creation_ops():
        model = kind._from_config(config, dtype=dtype)
    for pattern, wide in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(wide)
    return model


def as_published(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as `save_pretrained` arranges those of a new float model of this class."""
    fresh = copy.copy(model)
    vars(fresh).update(_weight_conversions=None, hf_quantizer=None)
    return dict(revert_weight_conversion(fresh, state))


def set_initialized(tensors: Iterable[Tensor]) -> None:
    """Has `initialize_weights` leave these alone."""
    for tensor in tensors:
        tensor._is_hf_initialized = True  # type: ignore[attr-defined]


def unsaved_keys(model: Any) -> Iterable[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def ignored_patterns(model: Any) -> Iterable[str]:
    """Of the tensors that a checkpoint may have and that the model does not want."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def ignore_patterns(model: Any, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = {*ignored_patterns(model), *patterns}


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def causal_class_name(model_type: str) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)


def group_experts(config: Any) -> None:
    """On a GPU "auto" may gather a float copy of each routed expert; this reaches our kernels."""
    if config._experts_implementation == "auto":
        config._experts_implementation_internal = "grouped_mm"


def pre_tokenizer_patterns() -> dict[str, str]:
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    return GGUF_PRE_TOKENIZER_SPLITS
