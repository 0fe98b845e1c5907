"""Qwen3, which norms its queries and keys, and the language model of Qwen3-VL."""

from __future__ import annotations

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.rope import (
    THREE_AXES,
    rope,
)
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Transformer

LAYERS = (steps.EPSILON, steps.SILU, steps.NO_WINDOW, rope(), steps.SEPARATE_QKV, steps.NO_BIASES)


class Qwen3(Transformer):
    has_layer_types = True
    head_norms = "q_norm", "k_norm"


class Qwen3VL(Qwen3):
    has_layer_types = False


QWEN3 = Family(
    "Qwen3",
    "qwen3",
    "qwen3.Qwen3Model",
    "Qwen3ForCausalLM",
    Gguf("qwen3", (*LAYERS, steps.BIASES)),
    Mlx((mlx.ANY_ROPE, mlx.full_attention)),
    step=Qwen3,
)
QWEN3_VL = Family(
    "Qwen3-VL",
    "qwen3_vl_text",
    "qwen3_vl.Qwen3VLTextModel",
    QWEN3.causal_lm,
    Gguf("qwen3vl", (*LAYERS, steps.BIASES, THREE_AXES)),
    step=Qwen3VL,
    wrappers=("qwen3_vl.Qwen3VLForConditionalGeneration",),
)
