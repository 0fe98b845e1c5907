"""Writing a command's model, and finding its float original again."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitlathe._base.extras import is_pretrained
from bitlathe._checkpoint.files import CONFIG
from bitlathe._checkpoint.manifest import saved_description, weight_files
from bitlathe._models import exporting
from bitlathe._models.saving import write_model
from bitlathe._models.skeleton import skeleton
from bitlathe._models.sources import ModelSource

ORIGIN = "quantized_from"
"""The entry of config.json that gives the float model's name on the Hub."""


def format_of(out: Path, format: str | None, gguf_type: str | None) -> str | None:
    """That which was asked for, or that the name of the output or a GGUF type implies."""
    is_gguf = out.suffix.lower() == ".gguf"
    if is_gguf and format not in (None, "gguf"):
        raise ValueError(
            f"quantize: {out} names a GGUF file, and --format {format} writes a folder; change one"
        )
    return format or ("gguf" if is_gguf or gguf_type else None)


def check_destination(out: Path, format: str | None) -> None:
    exporting.check_target("quantize", out, format)
    if format == "gguf":
        if os.path.lexists(out) and not exporting.writer(format).is_ours(out):
            raise FileExistsError(
                f"quantize: bitlathe did not write {out} as it now is; name another file"
            )
    elif ((out / CONFIG).exists() or weight_files(out)) and not saved_description(out):
        raise FileExistsError(
            f"quantize: {out} holds a model that bitlathe did not write, whose place there would "
            "be lost; name another folder"
        )


def check_exportable(source: ModelSource, format: str) -> None:
    """Finds what a writer would refuse in the model's settings, names and tokenizer."""
    empty = skeleton(source.checkpoint, None)
    if format == "gguf":
        # An adapter's tokenizer may have tokens that the model has yet to get.
        exporting.plan_gguf(
            empty, None if _tuned_tokenizer(source) else exporting.tokenizer_of(source)
        )
    else:
        exporting.plan_folder(empty, format)


def check_keeps_source(source: ModelSource, out: Path) -> None:
    """Converting in place is allowed where nothing is rounded or merged."""
    is_same = out.exists() and out.samefile(source.checkpoint.origin)
    if is_same and (source.adapter or not source.is_quantized):
        raise FileExistsError(
            f"quantize: {out} is the model itself, whose own weights would be lost; name another"
        )


def merged(model: Any, source: ModelSource) -> Any:
    """The model with the source's adapter added to its weights."""
    return source.adapter.merge(model, _tuned_tokenizer(source)) if source.adapter else model


def _tuned_tokenizer(source: ModelSource) -> Any:
    return source.tokenizer() if source.adapter and source.adapter.changes_tokenizer else None


def write(model: Any, source: ModelSource, out: Path, format: str | None) -> None:
    source.checkpoint.close()  # `out` may be the source
    if format == "gguf":
        exporting.write_gguf(model, out, _tuned_tokenizer(source) or exporting.tokenizer_of(source))
        return
    if is_pretrained(model) and not source.is_quantized:
        vars(model.config).pop(ORIGIN, None)  # that of a model that was dequantized
        # People publish this folder, so a path on this machine must stay out of it.
        is_on_hub = source.checkpoint.folder.revision is not None
        if is_on_hub and not (source.filename or source.revision or source.adapter):
            setattr(model.config, ORIGIN, source.name)
    write_model(model, out, _tuned_tokenizer(source), 10**9, format, keep_tokenizer=False)


def original_of(
    source: ModelSource, reference: str | None, note: Callable[[str], None]
) -> ModelSource:
    """The source of the float model that `source` is to be compared with."""
    if not source.is_quantized:
        if reference is not None:
            raise ValueError(
                f"eval: {source.name} is a float model and so its own reference; leave out "
                "--reference, or name a quantized MODEL"
            )
        return source
    name = reference or getattr(source.config, ORIGIN, None)
    if not isinstance(name, str):
        raise ValueError(
            f"eval: {source.name} is quantized and does not name its float original; give that "
            "with --reference"
        )
    if reference is None:
        note(f"comparing with {name}; --reference names another float model")
    original = ModelSource("eval", name, {})
    if original.is_quantized:
        raise ValueError(f"eval: the reference {name} is quantized; name the float model")
    sizes = [each.config.get_text_config().vocab_size for each in (source, original)]
    if original.kind is not source.kind or sizes[0] != sizes[1]:
        raise ValueError(
            f"eval: {source.name} is a {source.kind.__name__} of {sizes[0]} tokens, and the "
            f"reference {name} is a {original.kind.__name__} of {sizes[1]}; name its own original"
        )
    return original
