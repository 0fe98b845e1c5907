"""Gemma 2, and what later Gemmas keep of it."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.names import POST_ATTENTION
from bitlathe._conversion.gguf.rope import (
    rope,
)
from bitlathe._conversion.gguf.step import (
    Step,
    number,
    plus_one,
    requires,
)
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Heads, Transformer
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import Columns

NAMES = {
    **POST_ATTENTION,
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
BASICS = (steps.EPSILON, requires(hidden_activation="gelu_pytorch_tanh", attention_bias=False))


def layers(depth_of_27b: int) -> tuple[Step, ...]:
    """No key gives the scores' scale: llama.cpp too tells the largest model by its depth."""

    def scalar(config: Mapping[str, int]) -> int:
        even = config["hidden_size"] // config["num_attention_heads"]
        return even if config["num_hidden_layers"] == depth_of_27b else config["head_dim"]

    scale = Step(
        lambda source: source.config.update(query_pre_attn_scalar=scalar(source.config)),
        lambda draft: draft.require(query_pre_attn_scalar=scalar(vars(draft.config))),
    )
    causal = requires(use_bidirectional_attention=False)
    return *BASICS, rope(), steps.SEPARATE_QKV, scale, causal, plus_one(r"norm\.weight$")


def _tied_head(draft: Draft) -> None:
    if "output.weight" in draft.tensors:
        draft.refuse("tie_word_embeddings", False, "True")


_LAYERS = (
    *layers(depth_of_27b=46),
    steps.windows(period=2, default=4096),
    Step(write=_tied_head),
    number("attn_logit_softcapping", "attn_logit_softcapping", 50.0),
    number("final_logit_softcapping", "final_logit_softcapping", 30.0),
)


class Gemma2(Transformer):
    has_layer_types = True
    norm_offset = 1.0

    def layer(self, layer: nn.Module, index: int) -> None:
        """Each half also has a norm on its result."""
        hidden, normed = self.hidden, self.normed
        result = self.builder.columns("result", hidden.width)
        self.norm(layer, "input_layernorm", hidden, normed)
        self.mixer(layer, index, normed, result, None)
        self.add_normed(layer, "post_attention_layernorm", result)
        self.norm(layer, "pre_feedforward_layernorm", hidden, normed)
        self.mlp(layer, normed, result, None)
        self.add_normed(layer, "post_feedforward_layernorm", result)

    def add_normed(self, layer: nn.Module, name: str, x: Columns) -> None:
        self.norm(layer, name, x, x)
        self.builder.add(ops.Add(x, self.hidden))

    def attend(self, module: nn.Module, index: int, heads: Heads, out: Columns) -> ops.Attention:
        is_capped = self.config._attn_implementation != "sdpa"  # which has no cap
        cap = self.guard.get(module, "attn_logit_softcapping") if is_capped else None
        return super().attend(module, index, heads, out)._replace(cap=cap)

    def head(self, root: nn.Module) -> ops.Head:
        return super().head(root)._replace(cap=self.config.final_logit_softcapping)


GEMMA2 = Family(
    "Gemma 2",
    "gemma2",
    "gemma2.Gemma2Model",
    "Gemma2ForCausalLM",
    Gguf("gemma2", _LAYERS, NAMES),
    Mlx((mlx.rope(), mlx.no_window), fits_float16=False),
    step=Gemma2,
)
