"""The names of tensors in llama.cpp and in transformers, for reading and for writing."""

from __future__ import annotations

import re
from collections.abc import Mapping

_PARTS = ("gate", "up", "down", "gate_up")
_USUAL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PARTS},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in _PARTS},
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in _PARTS},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PARTS},
}
POST_ATTENTION = {"post_attention_norm": "post_attention_layernorm"}
"""For the families that do not call it `ffn_norm`."""


def transformers_name(name: str, own: Mapping[str, str]) -> str:
    """A table names a whole tensor, or the module of a weight and a bias.

    An unknown name stays as it is, for the error that the model has no place for it.
    """
    block = re.match(r"blk\.(\d+)\.", name)
    prefix, rest = (f"model.layers.{block[1]}.", name[block.end() :]) if block else ("", name)
    module, _, attribute = rest.rpartition(".")
    for table in (own, _USUAL):
        if rest in table:
            return prefix + table[rest]
        if module in table:
            return f"{prefix}{table[module]}.{attribute}"
    return name


def gguf_name(key: str, own: Mapping[str, str]) -> str | None:
    """The inverse of `transformers_name`, or None if llama.cpp has no such tensor."""
    layer = re.match(r"model\.layers\.(\d+)\.", key)
    prefix, rest = (f"blk.{layer[1]}.", key[layer.end() :]) if layer else ("", key)
    module, _, attribute = rest.rpartition(".")
    for table in (own, _USUAL):
        for name, theirs in table.items():
            candidate = prefix + (name if theirs == rest else f"{name}.{attribute}")
            if theirs in (rest, module) and transformers_name(candidate, own) == key:
                return candidate
    return None
