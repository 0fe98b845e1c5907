"""LFM2, most of whose layers are short gated convolutions."""

from __future__ import annotations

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
from bitlathe._families.family import Family, Gguf, Mlx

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

LFM2 = Family(
    "LFM2",
    "lfm2",
    "lfm2.Lfm2Model",
    "Lfm2ForCausalLM",
    Gguf("lfm2", _LAYERS, _NAMES),
    Mlx((mlx.rope(), _widths_for_mlx)),
)
