"""What transformers derives from a config's positions, and other tools must be told."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def stretch(rope: Mapping[str, Any], context: int) -> float:
    return float(rope.get("factor") or context / rope["original_max_position_embeddings"])


def yarn_gain(factor: float, multiplier: float = 1.0) -> float:
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def attention_factor(rope: Mapping[str, Any], context: int) -> float:
    """By which YaRN and LongRoPE multiply the queries and the keys."""
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    factor = stretch(rope, context)
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(max(factor, 1), rope["original_max_position_embeddings"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_gain(factor, rope["mscale"]) / yarn_gain(factor, rope["mscale_all_dim"])
    return yarn_gain(factor)


def yarn_divisors(rope: Mapping[str, Any], size: int, context: int) -> Tensor:
    """Of each frequency, where `truncate=False` lets the ramp start and end between two."""

    def pair(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / (2 * math.pi * turns)
        return size * math.log(wavelength, rope["rope_theta"]) / 2

    low = max(pair(rope.get("beta_fast") or 32), 0)
    high = min(pair(rope.get("beta_slow") or 1), size - 1)
    ramp = ((torch.arange(size // 2).double() - low) / (high - low or 0.001)).clamp(0, 1)
    return torch.reciprocal(ramp / stretch(rope, context) + 1 - ramp)


def window_of(config: Any) -> int | None:
    """The sliding window, if a layer has one that is shorter than the context."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    window: int | None = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in kinds and window and window < config.max_position_embeddings
    return window if slides else None


def limited_context(runtime: str, limits: Mapping[str, int]) -> str:
    """The notice for a file whose context is shortened to the least of these limits."""
    setting = min(limits, key=limits.__getitem__)
    return (
        f"{runtime} does not apply this model's {setting}, so the context is declared as "
        f"{limits[setting]:,} tokens, within which it computes the same model"
    )
