"""Mixtral: Mistral with experts."""

from __future__ import annotations

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._families import blocks, llama
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.mistral import Mistral
from bitlathe_core.decoder import Columns


class Mixtral(Mistral):
    output_class = "MoeModelOutputWithPast"

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        blocks.describe(self.builder, self.guard.replaced(layer, "mlp"), x, out, add)


MIXTRAL = Family(
    "Mixtral",
    "mixtral",
    "mixtral.MixtralModel",
    "MixtralForCausalLM",
    Gguf(
        "llama",
        (
            llama.ROPE,
            *llama.LAYERS,
            steps.ONE_WINDOW,
            steps.experts("num_local_experts", width="intermediate_size"),
        ),
        aliases=("mistral3",),
        recognizes=lambda keys: keys.integer("expert_count", default=0, least=0),
    ),
    Mlx((mlx.rope(), mlx.no_window), {".mlp.": ".block_sparse_moe."}),
    step=Mixtral,
)
