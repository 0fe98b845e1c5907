"""Qwen2 with routed experts and a shared one."""

from __future__ import annotations

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.step import (
    fixed,
)
from bitlathe._families import qwen2
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe_core.decoder import Columns


class Qwen2Moe(qwen2.Qwen2):
    output_class = "MoeModelOutputWithPast"

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        if not self.guard.has_child(self.guard.child(layer, "mlp"), "experts"):
            return super().mlp(layer, x, out, add)
        block = self.own(layer, "mlp", "SparseMoeBlock")
        normalize = self.guard.get(self.guard.child(block, "gate"), "norm_topk_prob")
        self.shared_mixture(block, bool(normalize), x, out, add)


QWEN2_MOE = Family(
    "Qwen2-MoE",
    "qwen2_moe",
    "qwen2_moe.Qwen2MoeModel",
    "Qwen2MoeForCausalLM",
    Gguf("qwen2moe", (*qwen2.LAYERS, steps.experts(), fixed(norm_topk_prob=False), steps.OWN_HEAD)),
    Mlx((mlx.rope(), mlx.full_attention, mlx.expert_count)),
    step=Qwen2Moe,
)
