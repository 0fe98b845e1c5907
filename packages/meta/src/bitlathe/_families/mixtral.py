"""Mixtral: Mistral with experts."""

from __future__ import annotations

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._families import llama
from bitlathe._families.family import Family, Gguf, Mlx

MIXTRAL = Family(
    "Mixtral",
    "mixtral",
    "mixtral.MixtralModel",
    "MixtralForCausalLM",
    Gguf(
        "llama",
        (llama.ROPE, *llama.LAYERS, steps.experts("num_local_experts", width="intermediate_size")),
        aliases=("mistral3",),
        recognizes=lambda keys: keys.integer("expert_count", default=0, least=0),
    ),
    Mlx((mlx.rope(), mlx.no_window), {".mlp.": ".block_sparse_moe."}),
)
