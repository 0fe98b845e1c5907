"""Qwen2 and Qwen2.5, and the language model of those that take images."""

from __future__ import annotations

from dataclasses import replace

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.rope import (
    THREE_AXES,
    rope,
)
from bitlathe._conversion.gguf.step import (
    Step,
)
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Transformer

LAYERS = (
    steps.EPSILON,
    steps.SILU,
    steps.NO_WINDOW,
    rope(),
    steps.SEPARATE_QKV,
    steps.HEADS_FILL_THE_WIDTH,
    Step(lambda source: steps.zero_biases(source, "attn_[qkv]")),
)


class Qwen2(Transformer):
    has_layer_types = True


QWEN2 = Family(
    "Qwen2, Qwen2.5",
    "qwen2",
    "qwen2.Qwen2Model",
    "Qwen2ForCausalLM",
    Gguf("qwen2", LAYERS),
    Mlx((mlx.ANY_ROPE, mlx.full_attention)),
    step=Qwen2,
    wrappers=("llava.LlavaForConditionalGeneration",),
)
QWEN2_VL = Family(
    "Qwen2-VL",
    "qwen2_vl_text",
    "qwen2_vl.Qwen2VLTextModel",
    QWEN2.causal_lm,
    Gguf("qwen2vl", (*LAYERS, THREE_AXES), aliases=("qwen25vl",)),
    step=Qwen2,
    wrappers=("qwen2_vl.Qwen2VLForConditionalGeneration",),
)
QWEN2_5_VL = replace(
    QWEN2_VL,
    name="Qwen2.5-VL",
    model_type="qwen2_5_vl_text",
    backbone="qwen2_5_vl.Qwen2_5_VLTextModel",
    wrappers=("qwen2_5_vl.Qwen2_5_VLForConditionalGeneration",),
)
