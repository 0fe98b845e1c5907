"""A config on its way to mlx-lm, and the steps that several families share.

mlx-lm reads many settings under names that transformers no longer writes. Where it does not find
one, it takes a default without a word.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

from bitlathe._conversion.rope import attention_factor, stretch


@dataclass(frozen=True)
class Draft:
    model: nn.Module
    config: Any
    """That of transformers' language model."""
    content: dict[str, Any]
    """Of config.json."""
    warnings: list[str] = field(default_factory=list)

    def refuse(self, setting: str, value: object, allowed: str) -> NoReturn:
        raise ValueError(
            f"save: the model has {setting}={value!r}, and mlx-lm runs its family only with "
            f"{allowed}; leave out format, or choose another"
        )


Step = Callable[[Draft], None]


def rope(*known: str) -> Step:
    """`known` has the kinds of scaling that mlx-lm applies to the family."""

    def write(draft: Draft) -> None:
        given, context = draft.config.rope_parameters, draft.config.max_position_embeddings
        rope, content = given.get("full_attention", given), draft.content
        content |= {
            key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope
        }
        if (kind := rope["rope_type"]) == "default":
            return
        if kind not in known:
            draft.refuse("rope_type", kind, ", ".join(["default", *known]))
        scaling = {**rope, "type": kind}
        if (
            kind == "yarn"
            and (factor := stretch(rope, context)) > 1
            and rope.get("attention_factor")
        ):
            # mlx-lm derives that factor from these two.
            mscale = (attention_factor(rope, context) - 1) / (0.1 * math.log(factor))
            scaling |= {"mscale": mscale, "mscale_all_dim": 0}
        if kind == "longrope":
            derived = attention_factor({**rope, "attention_factor": None, "factor": None}, context)
            if not math.isclose(factor := attention_factor(rope, context), derived, rel_tol=1e-5):
                draft.refuse("attention_factor", factor, f"{derived:.5}")
        if rope.get("short_factor") != rope.get("long_factor"):
            draft.warnings.append("LongRoPE's short_factor, and always takes long_factor")
        if not rope.get("truncate", True):
            draft.warnings.append("YaRN's truncate=False, so a few frequencies differ slightly")
        content["rope_scaling"] = scaling
        if rope is given:
            content["rope_parameters"] = scaling

    return write


ANY_ROPE = rope("linear", "dynamic", "yarn", "llama3", "longrope")


def full_attention_every(setting: str) -> Step:
    """mlx-lm takes the period of the layers' types under this name, and no list of them."""

    def write(draft: Draft) -> None:
        kinds = draft.config.layer_types
        period = draft.content[setting] = [*kinds, "full_attention"].index("full_attention") + 1
        if any((kind == "full_attention") != (n % period == 0) for n, kind in enumerate(kinds, 1)):
            draft.refuse("layer_types", kinds, "full attention at even intervals")

    return write


def no_window(draft: Draft) -> None:
    """mlx-lm lets every layer of the family see the whole context."""
    config = draft.config
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None)
    if "sliding_attention" in kinds and window and window < config.max_position_embeddings:
        draft.warnings.append(f"its sliding window, so answers differ after {window} tokens")


def full_attention(draft: Draft) -> None:
    if "sliding_attention" in (kinds := draft.content.get("layer_types") or []):
        draft.refuse("layer_types", kinds, "full attention")


def expert_count(draft: Draft) -> None:
    draft.content["num_experts"] = draft.config.num_experts
