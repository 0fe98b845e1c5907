"""Qwen3.5 and its successors, most of whose layers are gated delta nets. Qwen3-Next came first."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bitlathe._conversion import mlx
from bitlathe._conversion.arranging import split
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.names import POST_ATTENTION
from bitlathe._conversion.gguf.rope import (
    THREE_AXES,
    even_sections,
    partial_rope,
)
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import (
    Order,
    Step,
    inputs_in,
    integer,
    outputs_in,
    plus_one,
    requires,
    transformed,
)
from bitlathe._families.family import Family, Gguf, Mlx

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NAMES = {
    **POST_ATTENTION,
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


def _read_layers(source: Source) -> None:
    keys, config = source.keys, source.config
    sections = even_sections(keys.integer("rope.dimension_count", default=config["head_dim"]))
    config["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    if not isinstance(recurrent := keys.get("attention.recurrent_layers"), list):
        period = keys.integer("full_attention_interval", default=4)
        recurrent = [(layer + 1) % period for layer in range(source.layers)]
    recurrent = recurrent[: source.layers]
    config["layer_types"] = ["linear_attention" if it else "full_attention" for it in recurrent]
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if heads % groups:
        keys.refuse("ssm.time_step_rank", heads, f"a multiple of its {groups} key heads")
    if (values := keys.integer("ssm.inner_size")) % heads:
        keys.refuse("ssm.inner_size", values, f"a multiple of its {heads} value heads")
    config["linear_value_head_dim"] = values // heads


def _write_layers(draft: Draft) -> None:
    config = draft.config
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    draft.keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    draft.keys["attention.recurrent_layers"] = recurrent
    draft.keys["full_attention_interval"] = [*recurrent, False].index(False) + 1


def _separate_projections(source: Source) -> None:
    """llama.cpp's converter can join those that take the same input."""
    config = source.config
    queries = 2 * config["num_attention_heads"] * config["head_dim"]  # each has a gate
    shared = config["num_key_value_heads"] * config["head_dim"]
    for layer, kind in enumerate(config["layer_types"]):
        for name in source.named(rf"^blk\.{layer}\.attn_qkv\.") if kind == "full_attention" else ():
            steps.split_qkv(source, name, [queries, shared, shared])
    heads, values = source.size("ssm.time_step_rank"), source.size("ssm.inner_size")
    joined = {
        "attn_qkv_gate": {"attn_qkv": _queries_and_keys(source) + values, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
    }
    for whole, parts in joined.items():
        for name in source.named(rf"\.{whole}\."):
            entries = split(name, source.tensors.pop(name), list(parts.values()))
            names = (name.replace(whole, part) for part in parts)
            source.tensors.update(zip(names, entries, strict=True))


def _queries_and_keys(file: Source | Draft) -> int:
    return 2 * file.size("ssm.group_count") * file.size("ssm.state_size")


def _value_heads(count: str, *, after_keys: bool = False) -> Order:
    """The file has the first value head of every key head, then every second one, and so on."""

    def order(file: Source | Draft) -> Tensor:
        groups, heads = file.size("ssm.group_count"), file.size("ssm.time_step_rank")
        start = _queries_and_keys(file) if after_keys else 0
        grouped = torch.arange(file.size(count)).view(groups, heads // groups, -1)
        return torch.cat([torch.arange(start), start + grouped.transpose(0, 1).flatten()])

    return order


def _moved_inputs(key: str, config: PreTrainedConfig) -> int:
    is_grouped = config.linear_num_value_heads != config.linear_num_key_heads
    return config.linear_value_head_dim if is_grouped and ".linear_attn.out_proj." in key else 0


def _nest_for_mlx(draft: mlx.Draft) -> None:
    """mlx-lm knows the family only as the language model of one that takes images."""
    text = dict(draft.content)
    draft.content.clear()
    draft.content.update({key: text.get(key) for key in ("dtype", "eos_token_id")})
    draft.content.update(model_type=text["model_type"].removesuffix("_text"), text_config=text)


_LAYERS = (
    steps.EPSILON,
    steps.SILU,
    steps.NO_BIASES,
    partial_rope(),
    THREE_AXES,
    integer("linear_conv_kernel_dim", "ssm.conv_kernel"),
    integer("linear_key_head_dim", "ssm.state_size"),
    integer("linear_num_key_heads", "ssm.group_count"),
    integer("linear_num_value_heads", "ssm.time_step_rank"),
    Step(_read_layers, _write_layers),
    Step(_separate_projections),
    outputs_in(_value_heads("ssm.inner_size", after_keys=True), r"\.(attn_qkv|ssm_conv1d)\."),
    outputs_in(_value_heads("ssm.inner_size"), r"\.attn_gate\."),
    outputs_in(_value_heads("ssm.time_step_rank"), r"\.ssm_(alpha\.|beta\.|dt\.|a$)"),
    inputs_in(_value_heads("ssm.inner_size"), r"\.ssm_out\."),
    plus_one(r"(?<!ssm_)norm\.weight$"),
    transformed(r"\.ssm_a$", lambda logs: -logs.exp(), lambda rates: rates.neg().log()),
)
_MLX = Mlx(
    (mlx.ANY_ROPE, mlx.full_attention_every("full_attention_interval"), _nest_for_mlx),
    prefix="language_model.",
    plus_one=r"(_layernorm|^model\.norm|\.[qk]_norm)\.weight$",
)

QWEN3_5 = Family(
    "Qwen3.5",
    "qwen3_5_text",
    "qwen3_5.Qwen3_5TextModel",
    "Qwen3_5ForCausalLM",
    Gguf("qwen35", _LAYERS, _NAMES, moved_inputs=_moved_inputs),
    _MLX,
)
QWEN3_5_MOE = Family(
    "Qwen3.5-MoE",
    "qwen3_5_moe_text",
    "qwen3_5_moe.Qwen3_5MoeTextModel",
    "Qwen3_5MoeForCausalLM",
    Gguf(
        "qwen35moe",
        (*_LAYERS, steps.experts(), requires(norm_topk_prob=True)),
        _NAMES,
        moved_inputs=_moved_inputs,
    ),
    _MLX,
)
QWEN3_NEXT = Family(
    "Qwen3-Next",
    "qwen3_next",
    "qwen3_next.Qwen3NextModel",
    "Qwen3NextForCausalLM",
    mlx=Mlx(plus_one=_MLX.plus_one),
)
