"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from __future__ import annotations

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.names import POST_ATTENTION
from bitlathe._conversion.gguf.rope import (
    rope,
)
from bitlathe._conversion.gguf.step import (
    requires,
)
from bitlathe._families.family import Family, Gguf, Mlx

_NAMES = POST_ATTENTION | {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}
_LAYERS = (
    steps.EPSILON,
    rope(),
    steps.SEPARATE_QKV,
    steps.windows(period=2),
    steps.experts("num_local_experts", width="intermediate_size"),
    steps.OWN_HEAD,
    requires(attention_bias=True, swiglu_limit=7.0),
)

GPT_OSS = Family(
    "gpt-oss",
    "gpt_oss",
    "gpt_oss.GptOssModel",
    "GptOssForCausalLM",
    Gguf("gpt-oss", _LAYERS, _NAMES),
    Mlx((mlx.ANY_ROPE,), {".switch_mlp.": ".experts."}),
    publishes_experts_fused=True,
)
