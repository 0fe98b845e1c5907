"""Phi-3 and Phi-4, which join their projections."""

from __future__ import annotations

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.arranging import concatenate
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.rope import (
    partial_rope,
)
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import (
    Step,
)
from bitlathe._families import blocks
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.mistral import Mistral
from bitlathe._families.transformer import Heads
from bitlathe_core.decoder import Columns


def _read_joined(source: Source) -> None:
    config, tensors = source.config, source.tensors
    config["original_max_position_embeddings"] = config["rope_parameters"].get(
        "original_max_position_embeddings", config["max_position_embeddings"]
    )
    for name in source.named(r"\.attn_q\."):
        names = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
        parts = [tensors.pop(each) for each in names if each in tensors]
        tensors[name.replace("attn_q", "attn_qkv")] = concatenate(name, parts, 0)


class Phi3(Mistral):
    def layer(self, layer: nn.Module, index: int) -> None:
        for name in ("resid_attn_dropout", "resid_mlp_dropout"):
            self.builder.no_dropout(layer, name)
        super().layer(layer, index)

    def project_heads(self, module: nn.Module, x: Columns) -> Heads:
        size = self.guard.get(module, "head_dim")
        queries = self.config.num_attention_heads * size
        keys = self.guard.get(module, "num_key_value_heads") * size
        joined = self.builder.columns("qkv", queries + 2 * keys)
        self.builder.project(module, x, qkv_proj=joined)
        return Heads(size, *joined.split(queries, keys, keys))

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        blocks.joined_mlp(self.builder, self.own(layer, "mlp", "MLP"), x, out, add)


PHI3 = Family(
    "Phi-3, Phi-4",
    "phi3",
    "phi3.Phi3Model",
    "Phi3ForCausalLM",
    Gguf(
        "phi3",
        (
            steps.EPSILON,
            steps.SILU,
            steps.NO_WINDOW,
            steps.ONE_WINDOW,
            steps.HEADS_FILL_THE_WIDTH,
            partial_rope("longrope"),
            Step(_read_joined),
        ),
        {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        stripping_names=("phi3", "phi-3"),
    ),
    Mlx((mlx.no_window, mlx.rope("linear", "longrope"))),
    step=Phi3,
)
