"""Mistral: Llama with a sliding window in every layer."""

from __future__ import annotations

from bitlathe._conversion import mlx
from bitlathe._families import llama
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Transformer


def _window_for_mlx(draft: mlx.Draft) -> None:
    if draft.config.sliding_window:
        draft.content["layer_types"] = ["sliding_attention"] * draft.config.num_hidden_layers


class Mistral(Transformer):
    def window(self, index: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window


MISTRAL = Family(
    "Mistral",
    "mistral",
    "mistral.MistralModel",
    "MistralForCausalLM",
    Gguf("llama", (llama.ROPE, *llama.LAYERS), recognizes=lambda keys: False),
    Mlx((mlx.ANY_ROPE, _window_for_mlx)),
    step=Mistral,
    wrappers=("mistral3.Mistral3ForConditionalGeneration", "llava.LlavaForConditionalGeneration"),
)
