"""The steps that several families share."""

from __future__ import annotations

import functools
import re

import torch
from torch import Tensor

from bitlathe._checkpoint.limits import check_limits
from bitlathe._conversion.arranging import computed, split
from bitlathe._conversion.entry import Entry
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import Order, Step, number, outputs_in, requires
from bitlathe._conversion.rope import window_of


def _read_sizes(source: Source) -> None:
    """Where a size is given for each layer, the config gets the largest."""
    keys, tensors, config = source.keys, source.tensors, source.config
    if keys.get("attention.causal") is False or keys.get("pooling_type"):
        keys.refuse("pooling_type", keys.get("pooling_type"), "causal language models")
    blocks = keys.integer("block_count")
    config["num_hidden_layers"] = blocks - keys.integer("nextn_predict_layers", default=0, least=0)
    check_limits(keys.file, config | {"blocks": blocks})
    width, heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
    head_dim = keys.integer("attention.key_length", default=width // heads)
    if (value := keys.integer("attention.value_length", default=head_dim)) != head_dim:
        keys.refuse("attention.value_length", value, f"that of the keys, {head_dim}")
    embedding = tensors.get("token_embd.weight")
    config |= {
        "vocab_size": embedding.shape[0] if embedding else 1,
        "hidden_size": width,
        "intermediate_size": max(keys.integers("feed_forward_length", blocks, 0, least=0)),
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys.integers("attention.head_count_kv", blocks, heads, 0)),
        "head_dim": head_dim,
        "max_position_embeddings": keys.integer("context_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def _write_sizes(draft: Draft) -> None:
    config, tensors = draft.config, draft.tensors
    # Where the sizes differ between layers, the last one has those of full attention.
    last = config.per_layer_config[-1] if getattr(config, "is_heterogeneous", False) else config
    head_dim = getattr(last, "head_dim", None) or config.hidden_size // config.num_attention_heads
    draft.require(is_causal=True)
    widths = [tensors[name].shape[-1] for name in draft.named(r"\.ffn_down(_exps)?\.weight")]
    draft.keys.update({
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "embedding_length": config.hidden_size,
        "feed_forward_length": widths[0],
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": last.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
    })  # fmt: skip


SIZES = Step(_read_sizes, _write_sizes)
"""Every family starts with this."""
EPSILON = number("rms_norm_eps", "attention.layer_norm_rms_epsilon")
SILU = requires(hidden_act="silu")
NO_BIASES = requires(attention_bias=False, mlp_bias=False, conv_bias=False)


def experts(
    count: str = "num_experts",
    used: str = "num_experts_per_tok",
    width: str = "moe_intermediate_size",
) -> Step:
    """The arguments are the config's names for those sizes."""

    def read(source: Source) -> None:
        keys, config = source.keys, source.config
        config[count], config[used] = map(keys.integer, ("expert_count", "expert_used_count"))
        if config[used] > config[count]:
            keys.refuse("expert_used_count", config[used], f"up to its {config[count]} experts")
        # Older files do not state these sizes.
        for name in source.named(r"\.ffn_down_exps\.weight")[:1]:
            config[width] = source.tensors[name].shape[-1]
        for name in source.named(r"\.ffn_down_shexp\.weight")[:1]:
            config["shared_expert_intermediate_size"] = source.tensors[name].shape[-1]

    def write(draft: Draft) -> None:
        draft.require(decoder_sparse_step=1, mlp_only_layers=[])
        shape = draft.tensors["blk.0.ffn_down_exps.weight"].shape
        draft.keys.update(
            expert_count=shape[0],
            expert_used_count=getattr(draft.config, used),
            expert_feed_forward_length=shape[-1],
        )
        if shared := draft.tensors.get("blk.0.ffn_down_shexp.weight"):
            draft.keys["expert_shared_feed_forward_length"] = shared.shape[-1]

    return Step(read, write)


def _separate_qkv(source: Source) -> None:
    config = source.config
    queries, shared = (
        config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
    )
    for name in source.named(r"\.attn_qkv\."):
        split_qkv(source, name, [queries, shared, shared])


SEPARATE_QKV = Step(_separate_qkv)
"""llama.cpp's converter can join them."""


def split_qkv(source: Source, name: str, outputs: list[int]) -> None:
    for part, entry in zip("qkv", split(name, source.tensors.pop(name), outputs), strict=True):
        source.tensors[name.replace("qkv", part)] = entry


def _paired_rows(heads: str) -> Order:
    def order(file: Source | Draft) -> Tensor:
        if isinstance(file, Draft):
            count, size = getattr(file.config, heads), file.size("attention.key_length")
        else:
            count, size = file.config[heads], file.config["head_dim"]
            if size % 2:
                file.keys.refuse("attention.key_length", size, "heads of an even size")
        return torch.arange(count * size).view(count, 2, -1).mT.flatten()

    return order


PAIRED_ROWS = (
    outputs_in(_paired_rows("num_attention_heads"), r"\.attn_q\."),
    outputs_in(_paired_rows("num_key_value_heads"), r"\.attn_k\."),
)
"""In the file, rows i and i + head_dim / 2 of each head are neighbours."""


def zero_biases(source: Source, layers: str) -> None:
    """llama.cpp takes each bias as optional, where transformers wants all of a kind or none."""
    for name in source.named(rf"\.({layers})\.weight"):
        weight = source.tensors[name]
        zeros = functools.partial(torch.zeros, weight.shape[0])
        bias = Entry(weight.file, weight.shape[:1], zeros)
        source.tensors.setdefault(re.sub("weight$", "bias", name), bias)


def _read_biases(source: Source) -> None:
    kinds = {"attention_bias": "attn_[qkv]|attn_output", "mlp_bias": "ffn_(gate|up|down)"}
    for setting, layers in kinds.items():
        source.config[setting] = bool(source.named(rf"\.({layers})\.bias"))
        if source.config[setting]:
            zero_biases(source, layers)


BIASES = Step(_read_biases)


def windows(period: int | None, default: int | None = None) -> Step:
    """Sliding layers. Unless the file lists them, the last of each `period` sees all the context.

    `default` is the window of a file that states none, and 0 if such a file has no sliding layers.
    """
    pattern = "attention.sliding_window_pattern"

    def usual(layers: int, period: int) -> list[bool]:
        return [not period or (layer + 1) % period > 0 for layer in range(layers)]

    def read(source: Source) -> None:
        keys, config = source.keys, source.config
        window = keys.integer("attention.sliding_window", default=default, least=int(default != 0))
        if not window:
            flags = [False] * source.layers
        elif not isinstance(flags := keys.get(pattern), list):
            flags = usual(source.layers, keys.integer(pattern, default=period or 6, least=0))
        config["sliding_window"] = window or config["max_position_embeddings"]
        config["layer_types"] = ["sliding_attention" if it else "full_attention" for it in flags]

    def write(draft: Draft) -> None:
        flags = [kind == "sliding_attention" for kind in draft.config.layer_types]
        draft.keys["attention.sliding_window"] = draft.config.sliding_window
        # Older releases of llama.cpp take no list where there is a period.
        if not period or flags != usual(len(flags), period):
            draft.keys[pattern] = flags

    return Step(read, write)


def _read_window(source: Source) -> None:
    window = source.keys.integer("attention.sliding_window", default=0, least=0)
    source.config["sliding_window"] = window or None


def _write_window(draft: Draft) -> None:
    if window := window_of(draft.config):
        draft.limits["sliding window"] = window
        if not getattr(draft.config, "layer_types", None):
            draft.keys["attention.sliding_window"] = window


NO_WINDOW = Step(write=_write_window)
"""llama.cpp lets every layer of the family see the whole context."""
ONE_WINDOW = Step(_read_window)
"""A file may still state a window, which the family's class then gives to every layer."""


def _heads_fill_the_width(draft: Draft) -> None:
    keys = draft.keys
    if keys["attention.key_length"] * keys["attention.head_count"] != keys["embedding_length"]:
        draft.refuse("head_dim", keys["attention.key_length"], "hidden_size / num_attention_heads")


HEADS_FILL_THE_WIDTH = Step(write=_heads_fill_the_width)


def _own_head(draft: Draft) -> None:
    """llama.cpp does not tie this family's."""
    draft.tensors.setdefault("output.weight", draft.tensors["token_embd.weight"])


OWN_HEAD = Step(write=_own_head)


def _restore_unit_dimensions(source: Source) -> None:
    for pattern, dim in _UNIT_DIMENSIONS.items():
        for name in source.named(pattern):
            entry = source.tensors[name]
            if len(entry.shape) == dim + 1:
                shape = (*entry.shape[:dim], 1, *entry.shape[dim:])
                source.tensors[name] = computed(entry, lambda values: values, shape)


def _drop_unit_dimensions(draft: Draft) -> None:
    for pattern, dim in _UNIT_DIMENSIONS.items():
        draft.compute(pattern, functools.partial(torch.squeeze, dim=dim))


_UNIT_DIMENSIONS = {r"(conv1d|\.conv)\.weight$": 1, r"ffn_gate_inp_shexp\.weight$": 0}
UNIT_DIMENSIONS = Step(_restore_unit_dimensions, _drop_unit_dimensions)
"""A depthwise convolution has one input channel, and a shared expert's gate one output.

The file leaves those dimensions out, and so do the families' steps.
"""
