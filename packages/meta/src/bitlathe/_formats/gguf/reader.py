"""A GGUF model, whole or split, as entries under transformers' names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from bitlathe._checkpoint.files import OpenFile
from bitlathe._checkpoint.limits import check_limits
from bitlathe._checkpoint.location import Folder
from bitlathe._conversion.arranging import scaled
from bitlathe._conversion.entry import Checkpoint, Entry
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.steps import SIZES, UNIT_DIMENSIONS
from bitlathe._conversion.settings import Settings
from bitlathe._families.family import Gguf
from bitlathe._families.registry import family_of_gguf
from bitlathe._formats.gguf.generation import read_generation
from bitlathe._formats.gguf.header import Stored
from bitlathe._formats.gguf.metadata import read_metadata
from bitlathe._formats.gguf.naming import model_key
from bitlathe._formats.gguf.tokenizer import special_ids
from bitlathe._formats.gguf.values import FLOATS, entry_of
from bitlathe_core.errors import CheckpointError


def open_gguf(folder: Folder, files: Sequence[OpenFile]) -> Checkpoint:
    metadata, stored = _read_parts(files)
    family, gguf, keys = family_of_gguf(metadata)
    if (version := metadata.get(rotation := "prism.hadamard.version")) is not None:
        metadata.refuse(rotation, version, "weights whose inputs need no rotation")
    tensors = {name: entry_of(tensor) for name, tensor in stored.items()}
    source = Source(keys, tensors, {"architectures": [family.causal_lm]})
    _apply_scales(source, gguf.names)
    SIZES.read(source)
    _trim_drafter(source, gguf)
    for step in (*gguf.steps, UNIT_DIMENSIONS):
        step.read(source)
    config = source.config
    check_limits(path := metadata.file, config)
    config |= (ids := special_ids(metadata, config["vocab_size"]))
    types = {FLOATS.get(tensor.type.name) for tensor in stored.values()}
    halves = types & {torch.float16, torch.bfloat16}
    config["dtype"] = halves.pop() if len(halves) == 1 and None not in types else torch.float32
    entries: dict[str, Entry] = {}
    for name, entry in tensors.items():
        if (key := model_key(name, gguf, source.layers)) in entries:
            raise CheckpointError(f"{entry.file}: {name} is a second tensor for {key}")
        entries[key] = replace(entry, outputs_first=True)
    sampling = read_generation(metadata, config["vocab_size"])
    generation = ids | sampling if sampling else None
    return Checkpoint("gguf", folder, path, path, config, generation, metadata, entries)


def _trim_drafter(source: Source, gguf: Gguf) -> None:
    """The blocks after the model's own only draft tokens, with its embeddings and its head."""
    source.drop(r"\.nextn\.(embed_tokens|shared_head_head)\.")
    first = source.layers
    if not (gguf.drafter_names and source.named(rf"^blk\.{first}\.nextn\.")):
        for layer in range(max(0, first), source.size("block_count")):
            source.drop(rf"^blk\.{layer}\.")
    elif norm := source.tensors.get("output_norm.weight"):
        source.tensors.setdefault(f"blk.{first}.nextn.shared_head_norm.weight", norm)


def _apply_scales(source: Source, names: Mapping[str, str]) -> None:
    """NVFP4 and FP8 weights have a factor beside them. Activations stay floats, and need none."""
    source.drop(r"\.input_scale$")
    for name in source.named(r"\.scale$"):
        weight, tensors = name.removesuffix("scale") + "weight", source.tensors
        is_parameter = name.split(".", 2)[-1] in names
        if weight in tensors and not is_parameter:
            tensors[weight] = scaled(name, tensors[weight], tensors.pop(name))


def _read_parts(files: Sequence[OpenFile]) -> tuple[Settings, dict[str, Stored]]:
    """The first file holds the metadata."""
    headers = [read_metadata(file) for file in files]
    stored: dict[str, Stored] = {}
    for index, (part, tensors) in enumerate(headers):
        path = part.file
        number = part.integer("split.no", default=0, least=0)
        count = part.integer("split.count", default=1, least=0) or 1  # a merged file says 0
        if (number, count) != (index, len(files)):
            raise CheckpointError(
                f"{path} is part {number + 1} of {count} of a model, and is not named so; keep the "
                f"parts in one folder, as NAME-00001-of-{count:05}.gguf and so on"
            )
        for tensor in tensors:
            if (other := stored.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(f"{tensor.name} is in both {other.file} and {path}")
    return headers[0][0], stored
