"""A tensor's name in the file and in the model, whose drafter is the file's last blocks."""

from __future__ import annotations

import re

from bitlathe._conversion.gguf.names import gguf_name, transformers_name
from bitlathe._families.family import DRAFTER, Gguf


def model_key(name: str, family: Gguf, layers: int) -> str:
    """`layers` counts those of the model itself."""
    if match := re.fullmatch(r"mtp\.layers\.(\d+)\.(.*)", name):  # ollama's
        number, rest = int(match[1]), match[2]
    elif (match := re.fullmatch(r"blk\.(\d+)\.(.*)", name)) and int(match[1]) >= layers:
        number, rest = int(match[1]) - layers, match[2]
    else:
        return transformers_name(name, family.names)
    module, _, attribute = rest.rpartition(".")
    if module in family.drafter_names and not number:
        return f"{DRAFTER}{family.drafter_names[module]}.{attribute}"
    key = transformers_name(f"blk.{number}.{rest}", family.names)
    return DRAFTER + key.removeprefix("model.") if key.startswith("model.") else name


def file_name(key: str, family: Gguf, layers: int) -> str | None:
    """The inverse of `model_key`, or None if llama.cpp has no such tensor."""
    if not (key.startswith(DRAFTER) and family.drafter_names):
        return gguf_name(key, family.names)
    if match := re.fullmatch(r"layers\.(\d+)\.(.*)", key.removeprefix(DRAFTER)):
        return gguf_name(f"model.layers.{layers + int(match[1])}.{match[2]}", family.names)
    module, _, attribute = key.removeprefix(DRAFTER).rpartition(".")
    names = [name for name, ours in family.drafter_names.items() if ours == module]
    return f"blk.{layers}.{names[0]}.{attribute}" if names else None
