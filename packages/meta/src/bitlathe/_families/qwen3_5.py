"""Qwen3.5 and its successors, most of whose layers are gated delta nets. Qwen3-Next came first."""

from __future__ import annotations

import copy
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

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
from bitlathe._families.transformer import Description, Heads, Transformer
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import Columns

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
    drafting = [False] * (draft.size("block_count") - len(recurrent))
    draft.keys["attention.recurrent_layers"] = recurrent + drafting
    draft.keys["full_attention_interval"] = [*recurrent, False].index(False) + 1


def _separate_projections(source: Source) -> None:
    """llama.cpp's converter can join those that take the same input."""
    config = source.config
    queries = 2 * config["num_attention_heads"] * config["head_dim"]  # each has a gate
    shared = config["num_key_value_heads"] * config["head_dim"]
    kinds = config["layer_types"]
    for layer in range(source.size("block_count")):
        kind = kinds[layer] if layer < len(kinds) else "full_attention"  # the drafter's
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
        if isinstance(file, Source) and file.keys.get("ssm.v_head_reordered") is False:
            groups = heads
        grouped = torch.arange(file.size(count)).view(groups, heads // groups, -1)
        return torch.cat([torch.arange(start), start + grouped.transpose(0, 1).flatten()])

    return order


def _moved_inputs(key: str, config: PreTrainedConfig) -> int:
    is_grouped = config.linear_num_value_heads != config.linear_num_key_heads
    return config.linear_value_head_dim if is_grouped and ".linear_attn.out_proj." in key else 0


def _drafter(backbone: nn.Module, count: int) -> nn.Module:
    """It joins the next token's embedding to the last hidden state, and runs full attention.

    transformers has no class for it. Its layers come after the model's own in the cache.
    """
    source = sys.modules[type(backbone).__module__]
    config: Any = copy.copy(backbone.config)
    prefix, width = type(backbone).__name__.removesuffix("TextModel"), config.hidden_size
    first = config.num_hidden_layers
    vars(config)["layer_types"] = ["full_attention"] * (first + count)
    layers = [getattr(source, f"{prefix}DecoderLayer")(config, first + n) for n in range(count)]
    drafter = nn.Module()
    drafter.fc = nn.Linear(2 * width, width, bias=False)
    drafter.layers = nn.ModuleList(layers)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        norm = getattr(source, f"{prefix}RMSNorm")(width, eps=config.rms_norm_eps)
        drafter.add_module(name, norm)
    for module in drafter.modules():
        if vars(module).get("config") is config:
            module.config = backbone.config
    return drafter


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
    plus_one(r"^(?!mtp\.).*(?<!ssm_)norm\.weight$"),  # ollama's drafter has the model's own
    transformed(r"\.ssm_a$", lambda logs: -logs.exp(), lambda rates: rates.neg().log()),
)
_GGUF = Gguf(
    "qwen35",
    _LAYERS,
    _NAMES,
    ollama=lambda blob: blob.rename(r"\.ssm_dt$", ".ssm_dt.bias"),
    drafter_names={
        "nextn.eh_proj": "fc",
        "nextn.enorm": "pre_fc_norm_embedding",
        "nextn.hnorm": "pre_fc_norm_hidden",
        "nextn.shared_head_norm": "norm",
    },
    moved_inputs=_moved_inputs,
)
_MLX = Mlx(
    (mlx.ANY_ROPE, mlx.full_attention_every("full_attention_interval"), _nest_for_mlx),
    prefix="language_model.",
    plus_one=r"(_layernorm|^model\.norm|\.[qk]_norm)\.weight$",
)


class Qwen3_5(Transformer):
    norm_offset = 1.0
    head_norms = "q_norm", "k_norm"

    def mixer(
        self, layer: nn.Module, index: int, x: Columns, out: Columns, add: float | None
    ) -> None:
        if self.guard.get(layer, "block_type") == "linear_attention":
            self._delta_net(self.own(layer, "linear_attn", "GatedDeltaNet"), index, x, out, add)
        else:
            super().mixer(layer, index, x, out, add)

    def project_heads(self, module: nn.Module, x: Columns) -> Heads:
        """Each head's query is followed by a gate for its output."""
        builder, (size, both, keys, values, _) = self.builder, super().project_heads(module, x)
        halves = builder.columns("queries and gates", both.width).split(*[both.width // 2] * 2)
        for start, half in zip((both.start, both.start + size), halves, strict=True):
            builder.add(ops.Gather(Columns(start, both.width - size), half, size, 2 * size))
        return Heads(size, halves[0], keys, values, gates=halves[1])

    def _delta_net(
        self, net: nn.Module, index: int, x: Columns, out: Columns, add: float | None
    ) -> None:
        builder, guard = self.builder, self.guard
        sizes = "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim"
        shape = ops.DeltaState(*(guard.get(net, name) for name in sizes))
        keys, values = shape.key_heads * shape.key_dim, shape.heads * shape.value_dim
        raw, mixed = (builder.columns(name, 2 * keys + values) for name in ("raw", "convolved"))
        gates, result = (builder.columns(name, values) for name in ("gates", "attended"))
        a, b = (builder.columns(name, shape.heads) for name in ("decays", "strengths"))
        self.check_index(net, index)
        builder.add(ops.ClearPadding(x))
        builder.project(net, x, in_proj_qkv=raw, in_proj_z=gates, in_proj_a=a, in_proj_b=b)
        self.convolve(net, "conv1d", raw, mixed, self._silu(net))

        q, k, v = mixed.split(keys, keys, values)
        rates, bias = builder.vector(net, "A_log"), builder.vector(net, "dt_bias")
        builder.add(ops.DeltaRule(q, k, v, a, b, result, builder.add_layer(shape), rates, bias))
        norm = self.own(net, "norm", "RMSNormGated")
        epsilon = guard.get(norm, "variance_epsilon")
        builder.add(ops.RmsNorm(result, result, builder.vector(norm, "weight"), epsilon))
        builder.add(ops.Gate(gates, result, result, self._silu(norm)))
        builder.project(net, result, out_proj=out, add=add)

    def _silu(self, module: nn.Module) -> ops.Activation:
        if (name := self.guard.get(module, "activation")) not in ("silu", "swish"):
            raise self.guard.decline(module, f"has the activation {name}, not silu")
        return "silu"

    def drafter(self, root: nn.Module) -> Description | None:
        """The MTP layer takes a token and the state that predicted it, and predicts the next."""
        builder, guard, width = self.builder, self.guard, self.hidden.width
        if not guard.has_child(root, "mtp"):
            return None
        mtp, state = guard.child(root, "mtp"), builder.columns("state", width)
        joined = builder.columns("joined", 2 * width)
        embedding, normed = joined.split(width, width)
        builder.embed(self.model, "embed_tokens", embedding)
        self.norm(mtp, "pre_fc_norm_embedding", embedding, embedding)
        self.norm(mtp, "pre_fc_norm_hidden", state, normed)
        builder.project(mtp, joined, fc=self.hidden)
        layer = self.own(guard.child(mtp, "layers"), "0", "DecoderLayer")
        self.layer(layer, guard.child(layer, "self_attn").layer_idx)
        self.norm(mtp, "norm", self.hidden, self.normed)
        return self.finish(state, self.normed, self.head(root))


class Qwen3_5Moe(Qwen3_5):
    output_class = "MoeModelOutputWithPast"

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        self.shared_mixture(self.own(layer, "mlp", "SparseMoeBlock"), True, x, out, add)


QWEN3_5 = Family(
    "Qwen3.5",
    "qwen3_5_text",
    "qwen3_5.Qwen3_5TextModel",
    "Qwen3_5ForCausalLM",
    _GGUF,
    _MLX,
    drafter=_drafter,
    step=Qwen3_5,
    wrappers=("qwen3_5.Qwen3_5ForConditionalGeneration",),
)
QWEN3_5_MOE = Family(
    "Qwen3.5-MoE",
    "qwen3_5_moe_text",
    "qwen3_5_moe.Qwen3_5MoeTextModel",
    "Qwen3_5MoeForCausalLM",
    replace(
        _GGUF,
        architecture="qwen35moe",
        steps=(*_LAYERS, steps.experts(), requires(norm_topk_prob=True)),
    ),
    _MLX,
    drafter=_drafter,
    step=Qwen3_5Moe,
    wrappers=("qwen3_5_moe.Qwen3_5MoeForConditionalGeneration",),
)
QWEN3_NEXT = Family(
    "Qwen3-Next",
    "qwen3_next",
    "qwen3_next.Qwen3NextModel",
    "Qwen3NextForCausalLM",
    mlx=Mlx(plus_one=_MLX.plus_one),
)
