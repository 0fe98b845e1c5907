"""Telling which tool wrote a checkpoint, and opening it with that tool's reader."""

from __future__ import annotations

import importlib
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bitlathe._checkpoint.companions import module_files, tokenizer_files
from bitlathe._checkpoint.files import CONFIG, EXPORT, GENERATION, KEPT, METHOD, OLD, OpenFile
from bitlathe._checkpoint.limits import read_config
from bitlathe._checkpoint.location import Folder, Source
from bitlathe._checkpoint.names import Found, find
from bitlathe._conversion.entry import FLOAT, Checkpoint
from bitlathe._conversion.settings import Settings
from bitlathe._formats.mlx_models import restore
from bitlathe._formats.selection import (
    choose_gguf,
    float_names,
    ggufs_in,
    safetensors_in,
    weight_names,
)
from bitlathe._formats.tensors import Tensors
from bitlathe._weight.checks import check_version
from bitlathe_core import require_package
from bitlathe_core.errors import CheckpointError

READERS = {
    METHOD: "native",
    "gptq": "gptq",
    "awq": "awq",
    "compressed-tensors": "compressed_tensors",
    **dict.fromkeys(("auto-round", "intel/auto-round"), "auto_round"),
    "mlx": "mlx",
    "bitsandbytes": "bitsandbytes",
    "fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "mxfp4": "mxfp4",
    "modelopt": "modelopt",
}
"""The module for each `quant_method`. Its `read(settings, tensors)` yields names and entries."""

_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_SECTIONS = ("quantization", "quantization_config", "compression_config")
_NOT_MODELS = {
    "adapter_config.json": "a PEFT adapter; name its base model, and give this as --adapter",
    "model_index.json": "a diffusers pipeline; name the folder of one model, such as its unet",
}
_NUMBERS = "(bos|eos|pad)_token_id|temperature|top_[kp]|min_p|repetition_penalty"
_ATTEMPTS, _PAUSE = 200, 0.01


def open_checkpoint(source: Source, revision: str | None, filename: str | None) -> Checkpoint:
    return open_found(find(source, revision, filename))


def open_found(found: Found, *, headers_only: bool = False) -> Checkpoint:
    """Reads the config and the headers, and holds the files open. A float model has no entries.

    With `headers_only` no weights are downloaded, and only a GGUF file has entries.
    """
    with found.folder.explaining(), torch.device("cpu"):
        folder, filename, tag = found
        if tag or (filename is not None and _is_gguf(folder.path / filename)):
            return _open_gguf(found, headers_only)
        return _open_folder(found, headers_only)


def _open_folder(found: Found, headers_only: bool) -> Checkpoint:
    """It takes no lock. If a save replaces the files meanwhile, it starts again."""
    folder = found.folder
    folder.fetch([CONFIG])
    for _ in range(_ATTEMPTS):
        before, listing = stamp(folder.path / CONFIG), stamp(folder.path)
        try:
            checkpoint = _open(found, before, headers_only)
        except CheckpointError:
            is_saving = before is None and (
                any(folder.path.glob(OLD + "*")) or stamp(folder.path) != listing
            )
            if not is_saving and stamp(folder.path / CONFIG) == before:
                raise
        else:
            if stamp(folder.path / CONFIG) == before:
                return checkpoint
        time.sleep(_PAUSE)
    moved = [*folder.path.glob(OLD + "*"), *folder.path.glob(KEPT + "*")]
    raise CheckpointError(
        f"{folder.path / CONFIG} is being replaced, or a save was killed as it replaced it; in "
        f"that case, move the old model's files back from {' and '.join(map(str, moved))}"
    )


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Changes when the file is replaced."""
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _open(found: Found, config_stamp: object, headers_only: bool) -> Checkpoint:
    folder, filename, _ = found
    path = folder.path / CONFIG
    config = read_config(path) if config_stamp else {}
    is_ours = Settings(path, config).section("quantization_config").get("quant_method") == METHOD
    if not (is_ours or filename) and ggufs_in(folder) and not safetensors_in(folder):
        return _open_gguf(found, headers_only)
    method, settings = _detect(folder, Settings(path, config))
    if filename and (method in (FLOAT, METHOD) or not filename.endswith(".safetensors")):
        raise CheckpointError(
            f"{folder.path / filename} is a file; pass the folder that holds it and {CONFIG}. "
            "Only a GGUF file, or the safetensors of another tool's format, can be named alone"
        )
    if method == FLOAT and not config_stamp:
        others = [f"; {folder.name} is {_NOT_MODELS[name]}" for name in folder.fetch(_NOT_MODELS)]
        raise CheckpointError(f"{path} cannot be read: there is no such file{''.join(others)}")
    generation = generation_in(folder)
    location, entries = folder.path, {}
    if method == METHOD:
        check_version(str(path), settings.get("format_version"))
    if folder.revision and not headers_only:  # from the same commit, for `save` to copy
        tokenizer_files(folder)
        module_files(folder)
    if method == FLOAT:
        names = float_names(folder, config)
    else:
        names = weight_names(folder, filename, trust_index=method == METHOD)
    if method != FLOAT and not headers_only:
        folder.download(names)
        reader = importlib.import_module(f"bitlathe._formats.{READERS[method]}")
        tensors = Tensors([folder.open(name) for name in names])
        location, entries = tensors.location, tensors.with_rest(reader.read(settings, tensors))
        if method == "mlx":
            config, entries = restore(Settings(path, config), entries)
    plain = _without_quantization(config)
    return Checkpoint(method, folder, location, path, plain, generation, settings, entries, names)


def generation_in(folder: Folder) -> dict[str, Any] | None:
    """The contents of its generation config."""
    if not folder.fetch([GENERATION]):
        return None
    content = read_config(path := folder.path / GENERATION)
    Settings(path, content).check_numbers(_NUMBERS)
    return content


def _is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    return path.suffix.lower() == ".gguf" or (
        path.is_file() and OpenFile(path).read(0, 4) == b"GGUF"
    )


def _open_gguf(found: Found, headers_only: bool) -> Checkpoint:
    require_package("gguf", ">=0.17", module="gguf", fix='pip install "bitlathe[models]"')
    from bitlathe._formats.gguf.reader import open_gguf

    folder = found.folder
    names = weight_names(folder, found.filename or choose_gguf(folder, found.tag))
    if not headers_only:
        folder.download(names)
    return replace(open_gguf(folder, [folder.open(name) for name in names]), files=names)


def _detect(folder: Folder, config: Settings) -> tuple[str, Settings]:
    """The method and its settings."""
    for owner in (config, config.section("text_config")):
        for key in _SECTIONS:
            settings = owner.section(key)
            # MLX names no method, and may keep the section of the checkpoint that it came from.
            if key == "quantization" and settings.get("bits", "mode") is not None:
                return "mlx", settings
            if key != "quantization" and settings.get("quant_method") is not None:
                return settings.word("quant_method", among=READERS), settings
    for name in folder.fetch(_SETTINGS_FILES):
        settings = Settings(folder.path / name, read_config(folder.path / name))
        return settings.word("quant_method", among=READERS, default=_SETTINGS_FILES[name]), settings
    settings = config.section("quantization_config")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # before methods had names
        return "bitsandbytes", settings
    if settings.values:
        settings.refuse("quant_method", None, ", ".join(READERS))
    return FLOAT, settings


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in (*_SECTIONS, EXPORT)}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = _without_quantization(plain["text_config"])
    return plain
