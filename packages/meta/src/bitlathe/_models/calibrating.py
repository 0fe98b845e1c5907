"""Turning a command's text into a model's inputs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from bitlathe._base.torch_internals import tree_leaves
from bitlathe._data import tokens
from bitlathe._data.documents import read_documents
from bitlathe._models.sources import ModelSource
from bitlathe._quantizer import duration, sampling
from bitlathe._quantizer.plan import make_plan

_WINDOW = 256


def read_calibration(
    source: ModelSource, choice: str, total: int, note: Callable[[str], None]
) -> Any:
    """The argument of `bitlathe.quantize` that --calibration stands for."""
    command, kind = source.command, source.kind.__name__
    if choice.lower() == "none":
        return None
    if choice.lower() == "self":
        if not sampling.is_causal(source.kind, source.config):
            raise ValueError(
                f"{command}: --calibration self needs a causal language model, and {source.name} "
                f"is a {kind}; give a file of text, or none"
            )
        return "self"
    if not Path(choice).expanduser().exists():
        raise FileNotFoundError(
            f"{command}: --calibration must be self, none or a file, and there is no {choice!r}"
        )
    if getattr(source.kind, "main_input_name", None) != "input_ids":
        raise ValueError(
            f"{command}: {source.name} is a {kind}, which takes no text; give --calibration none, "
            "or pass its inputs to bitlathe.quantize"
        )
    passages = tokens.spread(read_documents(Path(choice), note))
    windows = tokenize(command, source, passages, _WINDOW, total)
    note(f"calibrating on {sum(window.numel() for window in windows):,} tokens of {choice}")
    if source.config.is_encoder_decoder:
        return [{"input_ids": window, "decoder_input_ids": window} for window in windows]
    return windows


def duration_in_words(model: Any, source: ModelSource, calibration: Any, has_budget: bool) -> str:
    """`calibration` is what `read_calibration` gave, and not None."""
    targets, samples = make_plan(model, source.settings).targets, calibration == "self"
    if samples:
        count = sampling.SEQUENCES * sampling.longest_input(source.config, sampling.LENGTH)
    else:
        count = sum(window.numel() for window in tree_leaves(calibration))
    config = source.config.get_text_config()
    work = duration.multiply_adds(targets, config, count, samples=samples, has_budget=has_budget)
    return duration.in_words(work / duration.rate(model.device))


def tokenize(
    command: str, source: ModelSource, documents: Any, length: int, total: int
) -> list[Tensor]:
    length = sampling.longest_input(source.config, length)
    windows = tokens.windows(source.tokenizer(), documents, length, total)
    if not windows:
        raise ValueError(f"{command}: the text has no tokens for {source.name}; give more text")
    size = getattr(source.config.get_text_config(), "vocab_size", None)
    if size is not None and (largest := max(int(window.max()) for window in windows)) >= size:
        raise ValueError(
            f"{command}: the tokenizer of {source.name} gives token {largest}, and the model has "
            f"only {size}; save the model's own tokenizer in its folder"
        )
    return windows
