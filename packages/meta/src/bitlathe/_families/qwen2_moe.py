"""Qwen2 with routed experts and a shared one."""

from __future__ import annotations

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.step import (
    fixed,
)
from bitlathe._families import qwen2
from bitlathe._families.family import Family, Gguf, Mlx

QWEN2_MOE = Family(
    "Qwen2-MoE",
    "qwen2_moe",
    "qwen2_moe.Qwen2MoeModel",
    "Qwen2MoeForCausalLM",
    Gguf("qwen2moe", (*qwen2.LAYERS, steps.experts(), fixed(norm_topk_prob=False), steps.OWN_HEAD)),
    Mlx((mlx.rope(), mlx.full_attention, mlx.expert_count)),
)
