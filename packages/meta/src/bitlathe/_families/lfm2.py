"""LFM2, most of whose layers are short gated convolutions."""

from __future__ import annotations

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.rope import (
    rope,
)
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import (
    Step,
    integer,
    number,
)
from bitlathe._families import blocks
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Transformer
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import Columns

_NAMES = {
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    **{f"ffn_{part}": f"feed_forward.w{i}" for i, part in enumerate(("gate", "down", "up"), 1)},
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
}


def _read_layers(source: Source) -> None:
    if window := source.keys.get("attention.sliding_window"):
        source.keys.refuse("attention.sliding_window", window, "LFM2 models without one")
    heads = source.keys.integers("attention.head_count_kv", source.layers, least=0)
    source.config["layer_types"] = ["full_attention" if count else "conv" for count in heads]
    source.config["block_auto_adjust_ff_dim"] = False
    for name in source.named(r"\.ffn_down\.weight")[:1]:  # some files state the unadjusted width
        source.config["intermediate_size"] = source.tensors[name].shape[-1]


def _write_layers(draft: Draft) -> None:
    heads, kinds = draft.config.num_key_value_heads, draft.config.layer_types
    draft.keys["attention.head_count_kv"] = [heads * (kind != "conv") for kind in kinds]


def _widths_for_mlx(draft: mlx.Draft) -> None:
    width = next(
        m.out_features
        for name, m in draft.model.named_modules()
        if name.endswith(".feed_forward.w1")
    )
    draft.content.update(block_dim=draft.config.hidden_size, block_auto_adjust_ff_dim=False)
    draft.content.update(block_ff_dim=width, intermediate_size=width)


_LAYERS = (
    number("norm_eps", "attention.layer_norm_rms_epsilon"),
    integer("conv_L_cache", "shortconv.l_cache"),
    rope(),
    steps.SEPARATE_QKV,
    steps.NO_BIASES,
    steps.HEADS_FILL_THE_WIDTH,
    Step(_read_layers, _write_layers),
)


class Lfm2(Transformer):
    final_norm = "embedding_norm"
    layer_norms = "operator_norm", "ffn_norm"
    head_norms = "q_layernorm", "k_layernorm"
    attention_output = "out_proj"

    def mixer(
        self, layer: nn.Module, index: int, x: Columns, out: Columns, add: float | None
    ) -> None:
        if self.guard.get(layer, "is_attention_layer"):
            return super().mixer(layer, index, x, out, add)
        builder, module = self.builder, self.own(layer, "conv", "ShortConv")
        joined, result = builder.columns("raw", 3 * x.width), builder.columns("convolved", x.width)
        before, after, values = joined.split(x.width, x.width, x.width)
        self.check_index(module, index)
        builder.add(ops.ClearPadding(x))
        builder.project(module, x, in_proj=joined)
        builder.add(ops.Gate(before, values, values, "identity"))
        self.convolve(module, "conv", values, result, "identity")
        builder.add(ops.Gate(after, result, result, "identity"))
        builder.project(module, result, out_proj=out, add=add)

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        mlp = self.own(layer, "feed_forward", "MLP")
        blocks.gated(self.builder, mlp, ("w1", "w3", "w2"), "silu", x, out, add)


class Lfm2Moe(Lfm2):
    output_class = "MoeModelOutputWithPast"

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        builder, guard = self.builder, self.guard
        if not guard.has_child(guard.child(layer, "feed_forward"), "experts"):
            return super().mlp(layer, x, out, add)
        block = self.own(layer, "feed_forward", "SparseMoeBlock")
        router = self.own(block, "gate", "TopKRouter")
        is_biased = guard.get(router, "use_expert_bias")
        routing = ops.Routing(
            guard.get(router, "top_k"),
            bool(guard.get(router, "norm_topk_prob")),
            "sigmoid",
            choice_bias=builder.vector(block, "expert_bias") if is_biased else None,
            epsilon=1e-6,
            factor=guard.get(router, "routed_scaling_factor"),
        )
        experts, mixed = self.own(block, "experts", "Experts"), builder.columns("mixed", x.width)
        logits = blocks.route(builder, router, x)
        builder.add(blocks.experts(builder, experts, routing, x, logits, mixed))
        self.put(mixed, out, add)


LFM2 = Family(
    "LFM2",
    "lfm2",
    "lfm2.Lfm2Model",
    "Lfm2ForCausalLM",
    Gguf(
        "lfm2",
        _LAYERS,
        _NAMES,
        ollama=lambda blob: blob.rename(r"^output_norm\.", "token_embd_norm."),
    ),
    Mlx((mlx.rope(), _widths_for_mlx)),
    step=Lfm2,
    wrappers=("lfm2_vl.Lfm2VlForConditionalGeneration",),
)
LFM2_MOE = Family(
    "LFM2-MoE", "lfm2_moe", "lfm2_moe.Lfm2MoeModel", "Lfm2MoeForCausalLM", step=Lfm2Moe
)
