"""What `bitlathe show` says of a model. It reads configs and headers, and downloads no weights."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from bitlathe._base.memory import free_bytes, most_bytes
from bitlathe._chat.syntaxes import features_of
from bitlathe._checkpoint.names import Found
from bitlathe._conversion.entry import Checkpoint
from bitlathe._engine.context import cache_bytes_per_token, context_of
from bitlathe._families.family import DRAFTER
from bitlathe._families.registry import family_of_type, has_native_step
from bitlathe._formats.opening import open_found
from bitlathe._formats.selection import gguf_models, ggufs_in
from bitlathe._models.sizing import empty_model, size_of, stored_tensors
from bitlathe._models.sources import default_bits
from bitlathe._models.tokenizers import chat_templates
from bitlathe._quantizer.plan import QuantizeOptions

_DTYPE_NAMES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


@dataclass
class Summary:
    """Its fields are the keys of the command's JSON."""

    model_class: str
    family: str | None
    parameters: int
    format: str
    file: str
    types: dict[str, float]
    """The share of the weights that each type holds."""
    file_bytes: int
    bits_per_weight: float
    quantized_on_load: int | None
    """The bits that a float model is given."""
    memory_bytes: int
    cache_bytes_per_token: int | None
    context: int | None
    device: str
    free_bytes: int
    fits: bool
    """Whether it would, with nothing else in memory."""
    native_step: bool
    drafter: bool
    chat: bool
    tools: bool
    reasoning: bool


def files_of(found: Found) -> dict[str, int]:
    """The first file of each GGUF model to choose from, and the bytes of all of its files."""
    folder, names = found.folder, ggufs_in(found.folder)
    if found.filename and folder.revision is None:  # its neighbours have nothing to do with it
        return {}
    models = gguf_models(folder, names) if names else []
    return {parts[0]: sum(folder.size(name) or 0 for name in parts) for parts in models}


def summarize(found: Found, device: torch.device, bits: int | None) -> Summary:
    checkpoint = open_found(found, headers_only=True)
    with found.folder.explaining():
        tensors = stored_tensors(checkpoint)
    names = [*checkpoint.entries, *(tensors.left if tensors else ())]
    stored = Counter[str]()
    for tensor in tensors.left.values() if tensors and checkpoint.is_float else ():
        stored[_DTYPE_NAMES.get(tensor.dtype, tensor.dtype)] += math.prod(tensor.shape)
    model = empty_model(checkpoint, tensors)
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else None
    family = family_of_type(text.model_type) if text else None
    bits = bits or default_bits(checkpoint, type(model))
    memory = size_of(checkpoint, QuantizeOptions(bits), model).on(device)
    parameters = sum(tensor.numel() for tensor in model.parameters())
    file_bytes = sum(found.folder.size(name) or 0 for name in checkpoint.files)
    types = stored or _types(checkpoint)
    template = _template(checkpoint)
    features = features_of(template) if template else None
    generates = bool(text and model.can_generate())
    return Summary(
        type(model).__name__,
        family.name if family else None,
        parameters,
        checkpoint.format,
        checkpoint.files[0],
        {name: count / types.total() for name, count in types.most_common()},
        file_bytes,
        8 * file_bytes / max(1, parameters),
        bits if checkpoint.is_float else None,
        memory,
        cache_bytes_per_token(config) if generates else None,
        context_of(config) if text else None,
        str(device),
        free_bytes(device),
        memory <= most_bytes(device),
        has_native_step(type(model), config),
        bool(family and family.drafter and any(name.startswith(DRAFTER) for name in names)),
        bool(template),
        bool(features and features.tools),
        bool(features and features.reasoning),
    )


def _types(checkpoint: Checkpoint) -> Counter[str]:
    """Of a model that is not in float safetensors."""
    counts = Counter[str]()
    if checkpoint.format == "gguf":
        from bitlathe._formats.gguf.metadata import read_metadata

        for name in checkpoint.files:
            for tensor in read_metadata(checkpoint.folder.open(name))[1]:
                counts[tensor.type.name] += math.prod(tensor.shape)
        return counts
    settings = checkpoint.settings
    groups: Any = settings.get("config_groups")
    if isinstance(groups, dict) and groups:
        settings = settings.section("config_groups").section(list(groups)[-1]).section("weights")
    words = [settings.get("bnb_4bit_quant_type", "quant_algo", "mode", "type")]
    if settings.get("load_in_8bit"):
        words = ["int8"]
    if bits := settings.get("bits", "w_bit", "num_bits"):
        words.append(f"{bits} bits")
    if isinstance(size := settings.get("group_size", "q_group_size"), int) and size > 0:
        words.append(f"in groups of {size}")
    return Counter([" ".join(str(word) for word in words if word) or checkpoint.format])


def _template(checkpoint: Checkpoint) -> str:
    """All of its chat templates, as one text."""
    if checkpoint.format == "gguf":
        values = checkpoint.settings.values
        own = [values[key] for key in values if key.startswith("tokenizer.chat_template")]
        return "\n".join(text for text in own if isinstance(text, str))
    return "\n".join(chat_templates(checkpoint.folder).values())
