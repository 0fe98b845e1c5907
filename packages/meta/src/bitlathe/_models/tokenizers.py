"""Reading the tokenizer in a model's or an adapter's folder."""

from __future__ import annotations

import codecs
import tempfile
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from bitlathe._checkpoint.companions import TEMPLATES, VOCABULARIES, tokenizer_files
from bitlathe._checkpoint.files import MAX_INDEX_BYTES, read_object
from bitlathe._checkpoint.location import Folder
from bitlathe._conversion.settings import Settings
from bitlathe._data.encodings import decoded
from bitlathe_core.errors import CheckpointError


def read_tokenizer(folder: Folder, name: str, config: Any) -> Any:
    from transformers import AutoTokenizer

    files = tokenizer_files(folder)
    with folder.explaining():
        if not {*VOCABULARIES, "tokenizer_config.json"} & set(files):  # transformers would not say
            raise CheckpointError(f"{name} has no tokenizer; save one in its folder")
    if "tokenizer_config.json" in files:  # transformers would not name the file either
        path = folder.path / "tokenizer_config.json"
        Settings(path, read_object(path, MAX_INDEX_BYTES)).check_numbers("model_max_length")
    # transformers would take a byte-order mark for text, and needs a path in UTF-8.
    with tempfile.TemporaryDirectory() as clean:
        for file in files:
            Path(clean, file).parent.mkdir(exist_ok=True)
            content = (folder.path / file).read_bytes()
            Path(clean, file).write_bytes(content.removeprefix(codecs.BOM_UTF8))
        try:
            tokenizer = AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
            _restore_splitting(tokenizer, Path(clean, "tokenizer.json"))
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise CheckpointError(f"the tokenizer of {name} is unreadable: {error}") from error
    return tokenizer


def chat_templates(folder: Folder) -> dict[str, str]:
    """By name, such as "default" and "tool_use". The vocabulary, which is large, is not read."""
    names = {"chat_template.jinja": "default"}
    names |= {f"{TEMPLATES}/tool_use.jinja": "tool_use"}  # a mirror may list no files
    names |= {it: Path(it).stem for it in folder.files if fnmatchcase(it, f"{TEMPLATES}/*.jinja")}
    if files := folder.fetch(names):
        return {names[it]: decoded((folder.path / it).read_bytes(), it) for it in files}
    for name in folder.fetch(["chat_template.json", "tokenizer_config.json"]):
        with suppress(TypeError, KeyError):
            given = read_object(folder.path / name)["chat_template"]
            listed = [{"name": "default", "template": given}] if isinstance(given, str) else given
            return {str(it["name"]): str(it["template"]) for it in listed}
    return {}


def _restore_splitting(tokenizer: Any, file: Path) -> None:
    """transformers gives some classes GPT-2's way to split text, whatever their file says.

    SmolLM2 names such a class, but was trained with its file's steps, which llama.cpp has too.
    """
    from tokenizers import Tokenizer
    from tokenizers.pre_tokenizers import ByteLevel, Sequence

    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and isinstance(backend.pre_tokenizer, ByteLevel) and file.is_file():
        steps = Tokenizer.from_file(str(file)).pre_tokenizer
        if isinstance(steps, Sequence):  # a lone ByteLevel follows the config's add_prefix_space
            backend.pre_tokenizer = steps
