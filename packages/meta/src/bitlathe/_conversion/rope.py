"""What transformers derives from `rope_parameters`, and other tools must be told."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any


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
