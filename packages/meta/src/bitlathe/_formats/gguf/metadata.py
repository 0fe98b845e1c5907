"""A file's header, with llama.cpp's names and defaults where ollama's files have others."""

from __future__ import annotations

import re

from bitlathe._checkpoint.files import OpenFile
from bitlathe._conversion.gguf.ollama import TOWERS, Blob
from bitlathe._conversion.settings import Settings
from bitlathe._families.registry import adapt_blob
from bitlathe._formats.gguf.header import Stored, Strings, read_header

_TOKENS = "tokenizer.ggml.tokens"


def read_metadata(file: OpenFile) -> tuple[Settings, list[Stored]]:
    """With the tensors of its language model."""
    values, tensors = read_header(file)
    for key in [key for key in values if ".rope.scaling." in key]:
        if values[key] in ("", "default", 0) and values[key] is not False:  # it stands for none
            del values[key]
    blob = Blob(
        str(values.get("general.architecture")), values, {it.name: it.name for it in tensors}
    )
    adapt_blob(blob)
    tokens = values.get(_TOKENS)
    for tensor in tensors if blob.has_towers and isinstance(tokens, Strings) else ():
        if tensor.name == "token_embd.weight":  # a token for images may lie past its last row
            values[_TOKENS].count = min(values[_TOKENS].count, tensor.shape[0])
    kept = [it._replace(name=blob.names[it.name]) for it in tensors if not TOWERS.match(it.name)]
    return Settings(file.path, values), kept


def is_model(file: OpenFile) -> bool:
    """As opposed to what is published beside one, such as its projector for images."""
    values, tensors = read_header(file)
    names = [tensor.name for tensor in tensors]
    drafts = any(".nextn." in name for name in names) and not values.get("split.count")
    return not (
        values.get("general.type") in ("imatrix", "mmproj", "adapter")
        or re.search(
            r"^(clip|eagle\d*|dflash)$|assistant$", str(values.get("general.architecture"))
        )
        or (drafts and not any(name.startswith("blk.0.") for name in names))
    )
