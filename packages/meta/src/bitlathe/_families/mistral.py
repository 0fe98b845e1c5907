"""Mistral: Llama with a sliding window in every layer."""

from __future__ import annotations

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.settings import Settings
from bitlathe._families import llama
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Transformer


def _has_window(keys: Settings) -> bool:
    return keys.integer("attention.sliding_window", default=0, least=0) > 0


class Mistral(Transformer):
    def window(self, index: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window


MISTRAL = Family(
    "Mistral",
    "mistral",
    "mistral.MistralModel",
    "MistralForCausalLM",
    Gguf("llama", (llama.ROPE, *llama.LAYERS, steps.ONE_WINDOW), recognizes=_has_window),
    Mlx((mlx.no_window, mlx.ANY_ROPE)),
    step=Mistral,
    wrappers=("mistral3.Mistral3ForConditionalGeneration", "llava.LlavaForConditionalGeneration"),
)
