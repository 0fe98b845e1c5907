"""A model's own settings for sampling, in a generation config and in a file's keys."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from bitlathe._conversion.settings import Settings

_PREFIX, _SUPPRESSED = "general.sampling.", "tokenizer.ggml.suppress_tokens"
_SETTINGS: dict[str, tuple[str, type]] = {
    "temperature": ("temp", float),
    "repetition_penalty": ("penalty_repeat", float),
    "sequence": ("sequence", str),
    **{name: (name, int) for name in ("top_k", "penalty_last_n", "mirostat")},
    **{name: (name, float) for name in ("top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: (name, float) for name in ("mirostat_tau", "mirostat_eta")},
}
"""With the key and the type of each. transformers only carries along those that it lacks."""


def _is(kind: type, value: Any) -> bool:
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    if kind is int:
        return type(value) is int and abs(value) < 2**31
    return type(value) is str


def read_generation(metadata: Settings, vocabulary: int) -> dict[str, Any]:
    """llama.cpp passes over a value that it cannot parse."""
    given = {name: metadata.get(_PREFIX + key) for name, (key, _) in _SETTINGS.items()}
    settings = {name: value for name, value in given.items() if _is(_SETTINGS[name][1], value)}
    # A float32 has about seven digits.
    settings |= {name: float(f"{it:.7g}") for name, it in settings.items() if type(it) is float}
    sampled = settings.keys() & {"temperature", "top_k", "top_p", "min_p"}
    if settings.get("temperature", 1) <= 0:
        settings = {name: value for name, value in settings.items() if name not in sampled}
    elif sampled:
        settings["do_sample"] = True
    if isinstance(tokens := metadata.get(_SUPPRESSED), list):
        settings["suppress_tokens"] = [
            it for it in tokens if type(it) is int and 0 <= it < vocabulary
        ]
    return settings


def generation_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    keys = {
        _PREFIX + key: kind(settings[name])
        for name, (key, kind) in _SETTINGS.items()
        if _is(kind, settings.get(name))
    }
    tokens = settings.get("suppress_tokens")
    return keys | {_SUPPRESSED: list(tokens)} if tokens else keys
