"""Llama, and the many models that have its classes."""

from __future__ import annotations

from collections.abc import Iterable

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.ollama import Blob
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


def _from_ollama(blob: Blob) -> None:
    """Early files of Llama 3 name no pre-tokenizer."""
    if blob.lacks_pre_tokenizer and blob.metadata.get("tokenizer.ggml.model") == "gpt2":
        tokens = blob.metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, Iterable) and "<|start_header_id|>" in tokens:
            blob.metadata["tokenizer.ggml.pre"] = "llama-bpe"


LLAMA = Family(
    "Llama",
    "llama",
    "llama.LlamaModel",
    "LlamaForCausalLM",
    Gguf("llama", (ROPE, *LAYERS), aliases=("mistral3",), ollama=_from_ollama),
    Mlx((mlx.ANY_ROPE,)),
    step=Transformer,
    wrappers=(
        "idefics3.Idefics3ForConditionalGeneration",
        "llava.LlavaForConditionalGeneration",
        "smolvlm.SmolVLMForConditionalGeneration",
    ),
)
