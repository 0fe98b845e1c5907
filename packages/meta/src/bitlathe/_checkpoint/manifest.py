"""Which of a folder's files bitlathe wrote, and so may replace without keeping a copy."""

from __future__ import annotations

import copy
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from bitlathe._checkpoint.files import (
    CONFIG,
    EXPORT,
    GENERATION,
    INDEX,
    METHOD,
    WEIGHTS,
    read_object,
    write_json,
)
from bitlathe_core.errors import CheckpointError


def saved_config(folder: Path) -> dict[str, Any]:
    """The config of the folder's model; empty if it has none that can be read."""
    with suppress(CheckpointError):
        return read_object(folder / CONFIG)
    return {}


def description_in(config: dict[str, Any]) -> dict[str, Any]:
    """The entry in which bitlathe describes what it wrote; empty if there is none."""
    description = config.get("quantization_config")
    if not (isinstance(description, dict) and description.get("quant_method") == METHOD):
        description = config.get(EXPORT)
    return description if isinstance(description, dict) else {}


def saved_description(folder: Path) -> dict[str, Any]:
    """That of the folder's model. Other tools carry an export's entry on to what they write."""
    description = description_in(config := saved_config(folder))
    if description is config.get(EXPORT):
        files = description.get("files")
        if not isinstance(files, dict) or files.get(CONFIG) != _config_fingerprint(config):
            return {}
    return description


def weight_files(folder: Path) -> set[str]:
    patterns = WEIGHTS, INDEX, "model-?????-of-?????.safetensors"
    return {path.name for pattern in patterns for path in folder.glob(pattern)}


def fingerprint(path: Path) -> str:
    """Of a file or a folder."""
    digest = hashlib.sha256()
    for part in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if part.is_file():
            with part.open("rb") as file:
                digest.update(
                    f"{part.relative_to(path).as_posix()!a} {part.stat().st_size}".encode()
                )
                while block := file.read(1 << 20):
                    digest.update(block)
    return digest.hexdigest()[:16]


def _config_fingerprint(config: dict[str, Any]) -> str:
    """Of all in a config but the list of files, where this is kept."""
    unlisted = copy.deepcopy(config)
    description_in(unlisted)["files"] = None
    return hashlib.sha256(json.dumps(unlisted, sort_keys=True).encode()).hexdigest()[:16]


def record_files(folder: Path) -> None:
    """Lists a new folder's files in its config."""
    config = read_object(folder / CONFIG)
    others = [path for path in folder.iterdir() if path.name != CONFIG]
    files = {path.name: fingerprint(path) for path in others}
    description_in(config)["files"] = files | {CONFIG: _config_fingerprint(config)}
    write_json(folder / CONFIG, config)


def our_files(folder: Path, *, with_weights: bool = True) -> set[str]:
    """Those that bitlathe wrote and nobody has changed since. Telling that reads all of each."""
    if not (description := saved_description(folder)):
        return set()
    if not isinstance(files := description.get("files"), dict):  # `save_pretrained` lists none
        return {CONFIG, *weight_files(folder), *(path.name for path in folder.glob(GENERATION))}
    names = files.keys() - (() if with_weights else weight_files(folder))
    found = {path.name: fingerprint(path) for path in folder.iterdir() if path.name in names}
    found[CONFIG] = _config_fingerprint(saved_config(folder))
    return {name for name, digest in found.items() if digest == files.get(name)}
