"""Gemma 4: two sizes of head, shared keys and values, and an embedding for each layer."""

from __future__ import annotations

import torch

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.rope import (
    divisors,
    state_rope,
)
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import (
    Step,
    integer,
)
from bitlathe._families import gemma2, gemma3
from bitlathe._families.family import Family, Gguf, Mlx

_NAMES = {
    **gemma2.NAMES,
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{p}_exps.weight": f"experts.{p}_proj" for p in ("gate", "up", "down", "gate_up")},
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}


def _read_rope(source: Source) -> None:
    """The file's divisors are 1, and then huge for what is not rotated."""
    stored = divisors(source, "rope_freqs", source.config["head_dim"])
    rotated = int((stored == 1).sum())
    if not (stored[rotated:] > 1e20).all():
        source.keys.refuse("rope_freqs", stored.tolist(), "ones, followed by infinities")
    source.config["rope_parameters"] = {
        "rope_type": "proportional",
        "rope_theta": source.keys.number("rope.freq_base", default=1e4),
        "partial_rotary_factor": rotated / len(stored),
    }


def _write_rope(draft: Draft) -> None:
    full, wide = draft.config.rope_parameters["full_attention"], draft.size("attention.key_length")
    if full["rope_type"] != "proportional" or full.get("factor", 1) != 1:
        draft.refuse("rope_parameters", full, "proportional, with no factor, in full layers")
    state_rope(draft, full | {"rope_type": "default"}, wide)
    rotated = int(wide * full.get("partial_rotary_factor", 1) // 2)
    draft.add("rope_freqs.weight", torch.tensor([1.0] * rotated + [1e30] * (wide // 2 - rotated)))


def _read_sizes(source: Source) -> None:
    keys, config, layers = source.keys, source.config, source.layers
    wide, narrow = config["head_dim"], keys.integer("attention.key_length_swa")
    heads = config["num_attention_heads"]
    shared_heads = keys.integers("attention.head_count_kv", layers, heads)
    kinds = list(zip(config["layer_types"], shared_heads, strict=False))
    for name in source.named(r"^blk\.\d+\.attn_qkv\.weight"):
        kind, count = kinds[int(name.split(".")[1]) % len(kinds)]
        size = wide if kind == "full_attention" else narrow
        steps.split_qkv(source, name, [heads * size, count * size, count * size])
    for layer in range(max(0, layers - config["num_kv_shared_layers"]), layers):
        source.drop(rf"^blk\.{layer}\.attn_(k|v|k_norm)\.")  # it uses an earlier layer's cache
    widths = keys.integers("feed_forward_length", layers)
    config.update(
        head_dim=narrow,
        global_head_dim=wide,
        num_key_value_heads=dict(kinds).get("sliding_attention", heads),
        num_global_key_value_heads=dict(kinds).get("full_attention"),
        attention_k_eq_v=len(source.named(r"\.attn_v\.")) < len(source.named(r"\.attn_k\.")),
        intermediate_size=min(widths),
        use_double_wide_mlp=max(widths) > min(widths),
        vocab_size_per_layer_input=config["vocab_size"],
    )
    if source.named("ffn_gate_inp"):
        config["enable_moe_block"] = True
        _EXPERTS.read(source)


def _write_sizes(draft: Draft) -> None:
    config, tensors = draft.config, draft.tensors
    layers = range(config.num_hidden_layers)
    each = [config.per_layer_config[layer] for layer in layers]
    narrow = min(layer.head_dim for layer in each)
    draft.keys.update({
        "attention.key_length_swa": narrow,
        "attention.value_length_swa": narrow,
        "rope.dimension_count_swa": narrow,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in each],
        "feed_forward_length": [tensors[f"blk.{i}.ffn_down.weight"].shape[-1] for i in layers],
    })  # fmt: skip
    if config.enable_moe_block:
        _EXPERTS.write(draft)


def _sizes_for_mlx(draft: mlx.Draft) -> None:
    full = draft.config.per_layer_config[-1]
    draft.content["global_head_dim"] = full.head_dim
    draft.content["num_global_key_value_heads"] = full.num_key_value_heads


_EXPERTS = steps.experts(used="top_k_experts")
_LAYERS = (
    *gemma2.BASICS,
    steps.windows(period=None, default=0),
    Step(_read_rope, _write_rope),
    gemma3.LOCAL_ROPE,
    gemma3.OPTIONAL_CAP,
    integer("num_kv_shared_layers", "attention.shared_kv_layers", default=0, least=0),
    integer("hidden_size_per_layer_input", "embedding_length_per_layer_input", least=0),
    Step(_read_sizes, _write_sizes),
)
_MARKS = [
    mark
    for name in ("channel", "tool_call", "tool_response")
    for mark in (f"<|{name}>", f"<{name}|>")
]

GEMMA4 = Family(
    "Gemma 4",
    "gemma4_text",
    "gemma4.Gemma4TextModel",
    "Gemma4ForCausalLM",
    Gguf("gemma4", _LAYERS, _NAMES, tokenizer_model="gemma4", visible_tokens=(*_MARKS, '<|"|>')),
    Mlx((_sizes_for_mlx,), {".switch_mlp.": ".experts.switch_glu."}, fits_float16=False),
    publishes_experts_fused=True,
)
