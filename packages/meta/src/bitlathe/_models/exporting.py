"""What `save` hands to the writers of other tools' formats."""

from __future__ import annotations

import importlib
import warnings
from pathlib import Path
from typing import Any

import torch

from bitlathe._base.extras import is_pretrained
from bitlathe._checkpoint.pieces import Piece
from bitlathe._checkpoint.staging import check_file_writable, check_writable, staging_file
from bitlathe._models.sources import ModelSource
from bitlathe_core import require_package
from bitlathe_core.errors import CheckpointError

FORMATS = {"gguf": "gguf.writer", "mlx": "mlx", "compressed-tensors": "compressed_tensors"}
"""With the module in `_formats/writers` of each."""


def check_target(operation: str, path: Path, format: str | None) -> None:
    if format is not None and not (isinstance(format, str) and format in FORMATS):
        raise ValueError(
            f"{operation}: format must be {', '.join(map(repr, FORMATS))}, or left out for "
            f"bitlathe's own, got {format!r}"
        )
    (check_file_writable if format == "gguf" else check_writable)(operation, path)


def writer(format: str) -> Any:
    if format == "gguf":
        require_package("gguf", ">=0.17", module="gguf", fix='pip install "bitlathe[models]"')
    return importlib.import_module(f"bitlathe._formats.writers.{FORMATS[format]}")


def plan_folder(model: Any, format: str) -> tuple[dict[str, Any], list[Piece]]:
    """The config and the tensors, or a refusal."""
    _check_is_pretrained(model, format)
    with torch.device("cpu"):
        config, pieces = writer(format).plan(model)
    return config, pieces


def plan_gguf(model: Any, tokenizer: Any) -> Any:
    """The keys and the tensors, or a refusal."""
    _check_is_pretrained(model, "gguf")
    mix = getattr(getattr(model.config, "quantization_config", None), "gguf_type", None)
    with torch.device("cpu"):
        return writer("gguf").plan(model, tokenizer, mix)


def write_gguf(model: Any, path: Path, tokenizer: Any) -> None:
    problem = "the model came with none"
    if tokenizer is None and is_pretrained(model) and model.name_or_path:
        try:
            tokenizer = tokenizer_of(ModelSource("save", str(model.name_or_path), {}))
        except CheckpointError as error:
            problem = str(error)
    plan = plan_gguf(model, tokenizer)
    if tokenizer is None:
        message = f"saving with no tokenizer; pass tokenizer= to add one: {problem}"
        warnings.warn(message, stacklevel=3)
    with torch.device("cpu"), staging_file(path, writer("gguf").is_ours) as new:
        writer("gguf").write(plan, new)


def tokenizer_of(source: ModelSource) -> Any:
    """As the GGUF writer takes it. That of a GGUF file is copied, key for key."""
    return source.checkpoint.origin if source.checkpoint.format == "gguf" else source.tokenizer()


def _check_is_pretrained(model: Any, format: str) -> None:
    if not is_pretrained(model):
        raise ValueError(
            f"save: {format} is written only for transformers' models, got a "
            f"{type(model).__name__}; leave out format, and merge an adapter before quantizing"
        )
