"""SmolLM3: Llama with no rotation in every fourth layer."""

from __future__ import annotations

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.rope import (
    rope,
)
from bitlathe._conversion.gguf.step import (
    Step,
)
from bitlathe._families import llama
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Heads, Transformer


def _every_fourth(draft: Draft) -> None:
    layers = range(draft.config.num_hidden_layers)
    draft.require(no_rope_layers=[int((layer + 1) % 4 > 0) for layer in layers])


class SmolLM3(Transformer):
    has_layer_types = True

    def position(self, module: nn.Module, index: int, heads: Heads) -> None:
        if self.guard.get(module, "use_rope"):
            super().position(module, index, heads)


SMOLLM3 = Family(
    "SmolLM3",
    "smollm3",
    "smollm3.SmolLM3Model",
    "SmolLM3ForCausalLM",
    Gguf("smollm3", (rope(), *llama.LAYERS, steps.NO_BIASES, Step(write=_every_fourth))),
    Mlx((mlx.ANY_ROPE,)),
    step=SmolLM3,
)
