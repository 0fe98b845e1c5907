"""Gemma 2, and what later Gemmas keep of it."""

from __future__ import annotations

from collections.abc import Mapping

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

GEMMA2 = Family(
    "Gemma 2",
    "gemma2",
    "gemma2.Gemma2Model",
    "Gemma2ForCausalLM",
    Gguf("gemma2", _LAYERS, NAMES),
    Mlx((mlx.rope(), mlx.no_window), fits_float16=False),
)
