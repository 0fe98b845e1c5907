"""A config on its way to mlx-lm, and the steps that several families share.

mlx-lm reads many settings under names that transformers no longer writes. Where it does not find
one, it takes a default without a word.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

from bitlathe._conversion.rope import attention_factor, stretch, window_of


@dataclass(frozen=True)
class Draft:
    model: nn.Module
    config: Any
    """That of transformers' language model."""
    content: dict[str, Any]
    """Of config.json."""
    limits: dict[str, int] = field(default_factory=dict)
    """Settings that mlx-lm does not apply, with the context within which that changes nothing."""
    warnings: list[str] = field(default_factory=list)

    def refuse(self, setting: str, value: object, allowed: str) -> NoReturn:
        raise ValueError(
            f"save: the model has {setting}={value!r}, and mlx-lm runs its family only with "
            f"{allowed}; leave out format, or choose another"
        )


Step = Callable[[Draft], None]
_ORIGINAL = "original_max_position_embeddings"


def rope(*known: str, truncates: bool = False) -> Step:
    """`known` has the kinds of scaling that mlx-lm applies to the family. It follows `no_window`.

    `truncates` says that mlx-lm ignores YaRN's truncate=False in the family's published models.
    """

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
        if kind == "longrope":
            if rope["short_factor"] != rope["long_factor"]:  # mlx-lm always takes the latter
                draft.limits["change of LongRoPE's factors"] = rope[_ORIGINAL]
            scaling = _by_frequency(draft, rope, rope["short_factor"])
        elif kind == "yarn" and not rope.get("truncate", True) and not truncates:
            draft.refuse("truncate", False, "True")
        elif kind == "yarn":
            if (factor := stretch(rope, context)) > 1 and rope.get("attention_factor"):
                # mlx-lm derives that factor from these two.
                mscale = (attention_factor(rope, context) - 1) / (0.1 * math.log(factor))
                scaling |= {"mscale": mscale, "mscale_all_dim": 0}
            if not rope.get("truncate", True):
                draft.warnings.append(
                    "mlx-lm ignores YaRN's truncate=False in every model of this family, so it "
                    "rotates a few frequencies otherwise"
                )
        content["rope_scaling"] = scaling
        if rope is given:
            content["rope_parameters"] = scaling

    return write


def _by_frequency(draft: Draft, rope: Mapping[str, Any], divisors: list[float]) -> dict[str, Any]:
    """mlx-lm derives the attention factor from the two contexts, so those are chosen to give it."""
    context, original = draft.config.max_position_embeddings, rope[_ORIGINAL]
    gain, most = attention_factor(rope, context), min([context, *draft.limits.values()])
    derived = attention_factor({**rope, "attention_factor": None, "factor": None}, most)
    if gain < 1:
        draft.refuse("attention_factor", gain, "1 or more")
    if not math.isclose(gain, derived, rel_tol=1e-6):
        # The factor is sqrt(log(context) / log(original)). Of the longest pairs, the nearest.
        first = int(most**gain**-2)
        options = range(first, max(1, first - 1 - first // 100), -1)
        original = min(options, key=lambda it: abs(math.remainder(it**gain**2, 1)), default=2)
        most = round(original**gain**2)
        draft.limits.setdefault("attention factor at other contexts", most)
        draft.limits.update(dict.fromkeys(draft.limits, most))
    draft.content[_ORIGINAL] = original
    factors = {"short_factor": divisors, "long_factor": divisors, "attention_factor": gain}
    return {**rope, **factors, "type": "longrope", _ORIGINAL: original, "factor": most / original}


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
    if window := window_of(draft.config):
        draft.limits["sliding window"] = window


def full_attention(draft: Draft) -> None:
    if "sliding_attention" in (kinds := draft.content.get("layer_types") or []):
        draft.refuse("layer_types", kinds, "full attention")


def expert_count(draft: Draft) -> None:
    draft.content["num_experts"] = draft.config.num_experts
