"""Qwen3 with experts, and the language model of Qwen3-VL with them."""

from __future__ import annotations

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.rope import (
    THREE_AXES,
)
from bitlathe._conversion.gguf.step import (
    fixed,
)
from bitlathe._families import qwen3
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.mixtral import Mixtral
from bitlathe._families.qwen3 import Qwen3VL
from bitlathe_core.decoder import Columns

_LAYERS = (*qwen3.LAYERS, steps.experts(), fixed(norm_topk_prob=True))


class Qwen3Moe(Mixtral):
    head_norms = "q_norm", "k_norm"


class Qwen3VLMoe(Qwen3VL):
    output_class = "MoeModelOutputWithPast"

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        if not self.guard.has_child(self.guard.child(layer, "mlp"), "experts"):
            return super().mlp(layer, x, out, add)
        self.put(self.mixture(self.own(layer, "mlp", "SparseMoeBlock"), x, True), out, add)


QWEN3_MOE = Family(
    "Qwen3-MoE",
    "qwen3_moe",
    "qwen3_moe.Qwen3MoeModel",
    "Qwen3MoeForCausalLM",
    Gguf("qwen3moe", _LAYERS),
    Mlx((mlx.rope(), mlx.no_window, mlx.expert_count)),
    step=Qwen3Moe,
)
QWEN3_VL_MOE = Family(
    "Qwen3-VL-MoE",
    "qwen3_vl_moe_text",
    "qwen3_vl_moe.Qwen3VLMoeTextModel",
    QWEN3_MOE.causal_lm,
    Gguf("qwen3vlmoe", (*_LAYERS, THREE_AXES)),
    step=Qwen3VLMoe,
    wrappers=("qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration",),
)
