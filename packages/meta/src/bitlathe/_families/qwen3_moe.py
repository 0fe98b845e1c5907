"""Qwen3 with experts, and the language model of Qwen3-VL with them."""

from __future__ import annotations

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.rope import (
    THREE_AXES,
)
from bitlathe._conversion.gguf.step import (
    fixed,
)
from bitlathe._families import qwen3
from bitlathe._families.family import Family, Gguf, Mlx

_LAYERS = (*qwen3.LAYERS, steps.experts(), fixed(norm_topk_prob=True))

QWEN3_MOE = Family(
    "Qwen3-MoE",
    "qwen3_moe",
    "qwen3_moe.Qwen3MoeModel",
    "Qwen3MoeForCausalLM",
    Gguf("qwen3moe", _LAYERS),
    Mlx((mlx.rope(), mlx.full_attention, mlx.expert_count)),
)
QWEN3_VL_MOE = Family(
    "Qwen3-VL-MoE",
    "qwen3_vl_moe_text",
    "qwen3_vl_moe.Qwen3VLMoeTextModel",
    QWEN3_MOE.causal_lm,
    Gguf("qwen3vlmoe", (*_LAYERS, THREE_AXES)),
)
