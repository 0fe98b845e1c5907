"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from __future__ import annotations

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.names import POST_ATTENTION
from bitlathe._conversion.gguf.ollama import Blob
from bitlathe._conversion.gguf.rope import (
    rope,
)
from bitlathe._conversion.gguf.step import (
    requires,
)
from bitlathe._families import blocks
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Heads, Transformer
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import Columns

_NAMES = POST_ATTENTION | {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}
_LAYERS = (
    steps.EPSILON,
    rope("truncate"),
    steps.SEPARATE_QKV,
    steps.windows(period=2),
    steps.experts("num_local_experts", width="intermediate_size"),
    steps.OWN_HEAD,
    requires(attention_bias=True, swiglu_limit=7.0),
)


class GptOss(Transformer):
    has_layer_types = True
    output_class = "MoeModelOutputWithPast"

    def attend(self, module: nn.Module, index: int, heads: Heads, out: Columns) -> ops.Attention:
        sinks = self.builder.vector(module, "sinks")
        return super().attend(module, index, heads, out)._replace(sinks=sinks)

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        builder, guard, block = self.builder, self.guard, self.own(layer, "mlp", "MLP")
        router = self.own(block, "router", "TopKRouter")
        experts = self.own(block, "experts", "Experts")
        blocks.check_experts(
            guard, experts, is_concatenated=False, is_transposed=True, has_bias=True
        )
        logits = blocks.route(builder, router, x, builder.bias(router))
        operation = ops.Experts(
            x,
            logits,
            builder.columns("mixed", x.width),
            tuple(builder.weights(experts, "gate_up_proj", transposed=True)),
            tuple(builder.weights(experts, "down_proj", transposed=True)),
            ops.Routing(guard.get(router, "top_k"), normalize=True),
            "silu",
            ops.ClampedGate(guard.get(experts, "alpha"), guard.get(experts, "limit")),
            builder.vector(experts, "gate_up_proj_bias"),
            builder.vector(experts, "down_proj_bias"),
        )
        builder.add(operation)
        self.put(operation.out, out, add)


def _from_ollama(blob: Blob) -> None:
    if blob.architecture == "gptoss":
        blob.default("rope.scaling.type", "yarn")
        blob.metadata["tokenizer.ggml.pre"] = "gpt-4o"
        blob.rename(r"\.attn_out\.", ".attn_output.")
        blob.rename(r"\.attn_sinks$", ".attn_sinks.weight")
        blob.rename(r"\.ffn_norm\.", ".post_attention_norm.")


GPT_OSS = Family(
    "gpt-oss",
    "gpt_oss",
    "gpt_oss.GptOssModel",
    "GptOssForCausalLM",
    Gguf("gpt-oss", _LAYERS, _NAMES, aliases=("gptoss",), ollama=_from_ollama),
    Mlx((mlx.rope("linear", "yarn", "llama3", truncates=True),), {".switch_mlp.": ".experts."}),
    publishes_experts_fused=True,
    step=GptOss,
)
