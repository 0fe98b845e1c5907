"""Granite: Llama with four multipliers."""

from __future__ import annotations

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import (
    Step,
    number,
)
from bitlathe._families import llama
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Transformer
from bitlathe_core import decoder as ops


def _read_attention(source: Source) -> None:
    if source.keys.get("rope.scaling.finetuned") is False:
        source.keys.refuse("rope.scaling.finetuned", False, "models that rotate their keys")
    usual = source.config["head_dim"] ** -0.5
    number("attention_multiplier", "attention.scale", usual).read(source)


_MULTIPLIERS = (
    number("logits_scaling", "logit_scale"),
    number("residual_multiplier", "residual_scale", 1.0),
    number("embedding_multiplier", "embedding_scale", 1.0),
    Step(_read_attention, number("attention_multiplier", "attention.scale").write),
)


class Granite(Transformer):
    def begin(self) -> None:
        factor = self.guard.get(self.model, "embedding_multiplier")
        self.builder.add(ops.Scale(self.hidden, self.hidden, factor))

    def residual_factor(self, layer: nn.Module) -> float:
        return float(self.guard.get(layer, "residual_multiplier"))

    def head(self, root: nn.Module) -> ops.Head:
        return super().head(root)._replace(factor=1 / self.config.logits_scaling)


GRANITE = Family(
    "Granite",
    "granite",
    "granite.GraniteModel",
    "GraniteForCausalLM",
    Gguf("granite", (*_MULTIPLIERS, llama.ROPE, *llama.LAYERS)),
    Mlx((mlx.ANY_ROPE,)),
    step=Granite,
)
