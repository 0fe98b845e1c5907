"""Planning a model's file, and then writing it a matrix at a time."""

from __future__ import annotations

import hashlib
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy
import torch
from gguf import GGUFValueType
from torch import Tensor

from bitlathe._base.progress import track
from bitlathe._checkpoint.files import METHOD, OpenFile
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.steps import SIZES, UNIT_DIMENSIONS
from bitlathe._conversion.outgoing import Outgoing, language_model, split_experts
from bitlathe._conversion.rope import limited_context
from bitlathe._families.registry import FAMILIES
from bitlathe._formats.gguf.generation import generation_keys
from bitlathe._formats.gguf.header import read_header
from bitlathe._formats.gguf.naming import file_name
from bitlathe._formats.writers.gguf.blocks import packed, type_of
from bitlathe._formats.writers.gguf.tokenizer import tokenizer_keys
from bitlathe_core.errors import CheckpointError

_WRITTEN = {family.model_type: family.gguf for family in FAMILIES if family.gguf}
_CHECKSUM, _BLANK, _BLOCK = "bitlathe.sha256", b"0" * 64, 1 << 20
"""The key for the file's own digest, and what it holds while that is taken."""
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ONLY_FLOAT32 = re.compile(r"ffn_gate_inp|\.bias$")
_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}


class Plan(NamedTuple):
    architecture: str
    keys: dict[str, Any]
    tensors: dict[str, tuple[Outgoing, str]]
    """With the type of each."""


def plan(model: Any, tokenizer: Any, mix: str | None) -> Plan:
    """`mix` is the `gguf_type` that the model was quantized to, if that is known."""
    tensors = language_model(model, "gguf", _WRITTEN)
    config = model.config.get_text_config()
    family = _WRITTEN[config.model_type]
    architecture = family.architecture
    draft = Draft(architecture, config, {})
    for key, tensor in split_experts(tensors, model).items():
        if (name := file_name(key, family, config.num_hidden_layers)) is None:
            raise ValueError(
                f"save: llama.cpp's {architecture} has no place for {tensor.key}; remove it, or "
                "leave out format"
            )
        draft.tensors[name] = tensor
    SIZES.write(draft)
    if draft.named(r"\.nextn\."):
        draft.keys["block_count"] = blocks = len(draft.named(r"\.attn_norm\.weight"))
        draft.keys["nextn_predict_layers"] = blocks - config.num_hidden_layers
    for step in (UNIT_DIMENSIONS, *family.steps):
        step.write(draft)
    if draft.limits:
        draft.keys["context_length"] = min(draft.size("context_length"), *draft.limits.values())
        draft.warnings.append(limited_context("llama.cpp", draft.limits))
    keys = {f"{architecture}.{key}": value for key, value in draft.keys.items()}
    keys |= tokenizer_keys(tokenizer, family, draft.keys["vocab_size"], _ends(model))
    keys |= generation_keys(vars(getattr(model, "generation_config", model.config)))
    typed = {name: (tensor, _type(name, tensor)) for name, tensor in draft.tensors.items()}
    keys |= {
        "general.type": "model",
        "general.file_type": _file_type(typed, mix),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "general.quantized_by": METHOD,
    }
    for message in draft.warnings if model.device.type != "meta" else ():
        warnings.warn(message, stacklevel=2)
    return Plan(architecture, keys, typed)


def write_header(plan: Plan, path: Path) -> None:
    writer = gguf.GGUFWriter(path, plan.architecture)
    writer.add_string(_CHECKSUM, _BLANK.decode())
    for key, value in plan.keys.items():
        if isinstance(value, list):
            items = GGUFValueType.INT32 if type(value[0]) is int else _VALUE_TYPES[type(value[0])]
            writer.add_key_value(key, value, GGUFValueType.ARRAY, items)
        else:
            is_negative = type(value) is int and value < 0
            held = GGUFValueType.INT32 if is_negative else _VALUE_TYPES[type(value)]
            writer.add_key_value(key, value, held)
    for name, (tensor, type_name) in plan.tensors.items():
        kind = gguf.GGMLQuantizationType[type_name]
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(name, shape, numpy.dtype("uint8"), math.prod(shape), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def write(plan: Plan, path: Path) -> None:
    write_header(plan, path)
    # The package's own writer needs whole tensors, and does not say why a write failed.
    with path.open("rb+") as file:
        digest = hashlib.sha256(header := file.read())

        def append(data: bytes | memoryview) -> None:
            file.write(data)
            digest.update(data)

        append(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        for tensor, type_name in track("Writing", list(plan.tensors.values())):
            for part in _bytes(tensor, type_name):
                append(part.numpy().data)
            append(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
        file.seek(header.index(_BLANK))
        file.write(digest.hexdigest().encode())


def is_ours(path: Path) -> bool:
    """Whether bitlathe wrote this file, and nobody has changed it since."""
    try:
        stated = str(read_header(OpenFile(path))[0].get(_CHECKSUM)).encode()
    except CheckpointError:
        return False
    if len(stated) != len(_BLANK):
        return False
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(_BLOCK).replace(stated, _BLANK, 1))
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest().encode() == stated


def _ends(model: Any) -> list[int]:
    ends = getattr(model, "generation_config", model.config).eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or ())


def _type(name: str, tensor: Outgoing) -> str:
    """llama.cpp computes with 16-bit and quantized tensors only where it multiplies matrices."""
    if len(tensor.shape) == 1 or _ONLY_FLOAT32.search(name):
        return "F32"
    if not isinstance(tensor.source, Tensor):
        return type_of(tensor)
    return next((kind for kind, dtype in _FLOATS.items() if dtype == tensor.source.dtype), "F32")


def _bytes(tensor: Outgoing, type_name: str) -> Iterator[Tensor]:
    for matrix in tensor.matrices():
        if type_name in _FLOATS:
            yield matrix.floats().to(_FLOATS[type_name]).contiguous().flatten().view(torch.uint8)
        else:
            yield packed(matrix, type_name).flatten()


def _file_type(tensors: Mapping[str, tuple[Outgoing, str]], mix: str | None) -> int:
    """A label that tools show. Without a mix, it is that of the layers' commonest type."""
    sizes = Counter[str]()
    for name, (tensor, kind) in tensors.items():
        sizes[kind] += math.prod(tensor.shape) * (name.startswith("blk.") and len(tensor.shape) > 1)
    usual = sizes.most_common(1)[0][0]
    size = "M" if sum(count > 0 for kind, count in sizes.items() if kind != "F32") > 1 else "S"
    labels = [f"MOSTLY_{label}" for label in (mix, usual, f"{usual}_{size}", f"{usual}_MOE")]
    known = gguf.LlamaFileType.__members__
    return int(next((known[each] for each in labels if each in known), known["ALL_F32"]))
