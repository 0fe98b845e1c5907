"""Gemma 4: two sizes of head, shared keys and values, and an embedding for each layer."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.ollama import Blob
from bitlathe._conversion.gguf.rope import (
    divisors,
    state_rope,
)
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import (
    Step,
    integer,
)
from bitlathe._families import blocks, gemma2, gemma3
from bitlathe._families.builder import Builder
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.guard import Declined
from bitlathe._families.transformer import Description, Heads
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import Columns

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


def _from_ollama(blob: Blob) -> None:
    metadata = blob.metadata
    if metadata.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in metadata:
        metadata["tokenizer.ggml.model"] = "gemma4"
    blob.rename(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")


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


class Gemma4(gemma3.Gemma3):
    norm_offset = 0.0
    output_class = "Gemma4TextModelOutputWithPast"
    is_chain = False

    def __init__(self, builder: Builder, model: nn.Module) -> None:
        super().__init__(builder, model)
        self._shared: dict[str, int] = {}
        """For each type of layer, the one of the cache that later layers read."""
        self._per_layer: int = self.guard.get(model, "hidden_size_per_layer_input") or 0
        if self._per_layer:
            width = self.config.num_hidden_layers * self._per_layer
            self.add_embedding("per_layer_inputs", "embed_tokens_per_layer", width)

    def begin(self) -> None:
        """Each layer has its own embedding of the token, mixed with a projection of the usual."""
        if not self._per_layer:
            return
        builder, model, inputs = self.builder, self.model, self.embeddings[1].columns
        projected = builder.columns("projected", inputs.width)
        builder.project(model, self.hidden, per_layer_model_projection=projected)
        factor = self.guard.get(model, "per_layer_model_projection_scale")
        builder.add(ops.Scale(projected, projected, factor))
        self.norm(model, "per_layer_projection_norm", projected, projected)
        builder.add(ops.Add(projected, inputs))
        builder.add(ops.Scale(inputs, inputs, self.guard.get(model, "per_layer_input_scale")))

    def layer(self, layer: nn.Module, index: int) -> None:
        super().layer(layer, index)
        builder, size = self.builder, self._per_layer
        if size:
            gate = builder.columns("gate", size)
            own = Columns(self.embeddings[1].columns.start + index * size, size)
            builder.project(layer, self.hidden, per_layer_input_gate=gate)
            builder.add(ops.Gate(gate, own, gate, blocks.activation(builder, layer, "act_fn")))
            builder.project(layer, gate, per_layer_projection=self.normed)
            self.add_normed(layer, "post_per_layer_input_norm", self.normed)
        factor = builder.vector(layer, "layer_scalar")
        builder.add(ops.Scale(self.hidden, self.hidden, weight=factor))

    def project_heads(self, module: nn.Module, x: Columns) -> Heads:
        builder, size = self.builder, self.guard.get(module, "head_dim")
        queries = builder.columns("queries", builder.outputs(module, "q_proj"))
        if self.guard.get(module, "is_kv_shared_layer"):
            builder.project(module, x, q_proj=queries)
            return Heads(size, queries, None, None)
        width = builder.outputs(module, "k_proj")
        keys, values = builder.columns("keys", width), builder.columns("values", width)
        own = {"v_proj": values} if self.guard.has_child(module, "v_proj") else {}
        builder.project(module, x, add=None, q_proj=queries, k_proj=keys, **own)
        self._plain_norm(module, "v_norm", own.get("v_proj", keys), values, size)
        return Heads(size, queries, keys, values)

    def _plain_norm(
        self, parent: nn.Module, name: str, x: Columns, out: Columns, size: int
    ) -> None:
        """One with no weight."""
        norm = self.own(parent, name, "RMSNorm")
        if self.guard.get(norm, "with_scale"):
            raise self.guard.decline(norm, "has a weight")
        ones = torch.ones(size, dtype=torch.float32, device=self.builder.device)
        self.builder.add(ops.RmsNorm(x, out, ones, self.guard.get(norm, "variance_epsilon")))

    def cache_layer(self, module: nn.Module, index: int, heads: Heads) -> int:
        kind = self.guard.get(module, "layer_type")
        if heads.keys is None:
            return self._shared[kind]
        layer = super().cache_layer(module, index, heads)
        if self.guard.get(module, "store_full_length_kv"):
            self._shared[kind] = layer
        return layer

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        """The experts run beside the MLP, and are routed from the layer's own state."""
        builder, guard = self.builder, self.guard
        super().mlp(layer, x, out, add)
        if not guard.get(layer, "enable_moe_block"):
            return
        self.norm(layer, "post_feedforward_layernorm_1", out, out)
        router = self.own(layer, "router", "Router")
        self._plain_norm(router, "norm", self.hidden, x, x.width)
        factor, weight = guard.get(router, "scalar_root_size"), builder.vector(router, "scale")
        builder.add(ops.Scale(x, x, factor, weight))
        logits = builder.columns("routes", builder.outputs(router, "proj"))
        builder.project(router, x, proj=logits)
        factors = builder.vector(router, "per_expert_scale")
        routing = ops.Routing(self.config.top_k_experts, True, expert_factors=factors)
        self.norm(layer, "pre_feedforward_layernorm_2", self.hidden, x)
        mixed = builder.columns("mixed", x.width)
        experts = self.own(layer, "experts", "Experts")
        builder.add(blocks.experts(builder, experts, routing, x, logits, mixed))
        self.norm(layer, "post_feedforward_layernorm_2", mixed, mixed)
        builder.add(ops.Add(mixed, out))

    def head(self, root: nn.Module) -> ops.Head:
        return gemma2.Gemma2.head(self, root)

    def assistant(self, draft: nn.Module, target: Description) -> Description | None:
        """It takes a token and the state that predicted it, and reads this model's cache."""
        if not type(draft).__module__.startswith(f"{self.source.__package__}_assistant."):
            return None
        builder, width = self.builder, self.hidden.width
        if draft.backbone_hidden_size != width:
            raise Declined(f"it assists a model of width {draft.backbone_hidden_size}, not {width}")
        joined = builder.columns("joined", 2 * width)
        embedding, state = joined.split(width, width)
        builder.embed(self.model, "embed_tokens", embedding)

        own = type(self)(builder, self.guard.child(draft, "model"))
        builder.layers = list(target.program.cache.layers)
        for kind, layers in zip(self.config.layer_types, target.cache_layers, strict=True):
            if layers:
                own._shared[kind] = layers[0]
        builder.project(draft, joined, pre_projection=own.hidden)
        own.layers()
        own.norm(own.model, "norm", own.hidden, own.normed)
        builder.project(draft, own.normed, post_projection=state)
        found = own.finish(state, state, builder.head(draft, "lm_head", own.normed))
        return found._replace(program=replace(found.program, cache=target.program.cache))


class Gemma4Unified(Gemma4):
    output_class = "Gemma4UnifiedTextModelOutputWithPast"


GEMMA4 = Family(
    "Gemma 4",
    "gemma4_text",
    "gemma4.Gemma4TextModel",
    "Gemma4ForCausalLM",
    Gguf(
        "gemma4",
        _LAYERS,
        _NAMES,
        ollama=_from_ollama,
        tokenizer_model="gemma4",
        visible_tokens=(*_MARKS, '<|"|>'),
    ),
    Mlx((_sizes_for_mlx,), {".switch_mlp.": ".experts.switch_glu."}, fits_float16=False),
    publishes_experts_fused=True,
    step=Gemma4,
    wrappers=("gemma4.Gemma4ForConditionalGeneration",),
)
GEMMA4_UNIFIED = Family(
    "Gemma 4 Unified",
    "gemma4_unified_text",
    "gemma4_unified.Gemma4UnifiedTextModel",
    "Gemma4UnifiedForCausalLM",
    step=Gemma4Unified,
    wrappers=("gemma4_unified.Gemma4UnifiedForConditionalGeneration",),
)
