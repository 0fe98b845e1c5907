"""Llama, and the many models that have its classes."""

from __future__ import annotations

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.rope import (
    rope,
)
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Transformer

ROPE = rope("llama3", "longrope")
LAYERS = (
    steps.EPSILON,
    steps.SILU,
    steps.NO_WINDOW,
    steps.SEPARATE_QKV,
    *steps.PAIRED_ROWS,
    steps.BIASES,
)
"""The steps in GGUF, but for the rotation."""

LLAMA = Family(
    "Llama",
    "llama",
    "llama.LlamaModel",
    "LlamaForCausalLM",
    Gguf("llama", (ROPE, *LAYERS), aliases=("mistral3",)),
    Mlx((mlx.ANY_ROPE,)),
    step=Transformer,
    wrappers=(
        "idefics3.Idefics3ForConditionalGeneration",
        "llava.LlavaForConditionalGeneration",
        "smolvlm.SmolVLMForConditionalGeneration",
    ),
)
