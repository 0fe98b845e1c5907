"""A file's header, with llama.cpp's names and defaults where ollama's files have others."""

from __future__ import annotations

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
