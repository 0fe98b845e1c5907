"""Describes the step of a model of Llama's plan. A family's subclass overrides what differs."""

from __future__ import annotations

import re
import sys
from typing import Any, NamedTuple

import torch
from torch import nn

from bitlathe._families import blocks
from bitlathe._families.builder import Builder, full_name
from bitlathe._families.guard import Declined
from bitlathe._families.rotary import Rotary
from bitlathe.nn._layers import float_class
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import Columns

_FUNCTIONS = re.compile("attention_forward|attn_scale|conv1d|delta_rule|l2norm|mask|repeat_kv|rota")
"""In the names of the functions that transformers' layers call."""
_CACHE_METHODS = {
    "DynamicCache": ("update", "update_conv_state", "update_recurrent_state"),
    "DynamicLayer": ("update",),
    "DynamicSlidingWindowLayer": ("update",),
    "LinearAttentionLayer": ("update_conv_state", "update_recurrent_state"),
}


class Heads(NamedTuple):
    """An attention layer's operands. One that reads another layer's cache has no keys or values."""

    size: int
    queries: Columns
    keys: Columns | None
    values: Columns | None
    gates: Columns | None = None
    """Their sigmoids multiply the output."""


class Embedding(NamedTuple):
    argument: str
    """That of the model's forward which can take its place."""
    module: str
    columns: Columns


class Description(NamedTuple):
    program: ops.Program
    rotary: Rotary
    embeddings: list[Embedding]
    """They lie side by side, and are the input of a program with no head."""
    cache_layers: list[range]
    """For each of the model's layers, those of the cache that it writes."""
    output_class: Any


class Transformer:
    final_norm = "norm"
    layer_norms = "input_layernorm", "post_attention_layernorm"
    head_norms: tuple[str, str] | None = None
    """Those of the queries and the keys."""
    norm_offset = 0.0
    attention_output = "o_proj"
    has_layer_types = False
    """Whether the config's `layer_types` says which layers slide."""
    has_rope_types = False
    """Whether each type of layer has its own frequencies."""
    output_class = "BaseModelOutputWithPast"
    is_chain = True
    """Whether a layer's results go to the next layer alone."""

    def __init__(self, builder: Builder, model: nn.Module) -> None:
        self.builder, self.guard, self.model = builder, builder.guard, model
        self.source = sys.modules[float_class(type(model)).__module__]
        self.config = self.guard.get(model, "config")
        self.guard.sees_output_flags = True
        self._check_code()
        self._check_config()
        self.embeddings: list[Embedding] = []
        self.hidden = self.add_embedding("inputs_embeds", "embed_tokens", self.config.hidden_size)
        self._rope_types: list[str | None] = []
        self._cache_layers: list[range] = []

    @property
    def normed(self) -> Columns:
        return self.builder.columns("normed", self.hidden.width)

    def describe(self, root: nn.Module | None = None) -> Description:
        """From embeddings to states. With the model that holds the head, from tokens to logits."""
        for embedding in self.embeddings if root is not None else ():
            self.builder.embed(self.model, embedding.module, embedding.columns)
        self.begin()
        self.layers()
        self.norm(self.model, self.final_norm, self.hidden, self.normed)
        if root is not None:
            return self.finish(None, self.normed, self.head(root))
        width = self.embeddings[-1].columns.end - self.hidden.start
        return self.finish(Columns(self.hidden.start, width), self.normed, None)

    def drafter(self, root: nn.Module) -> Description | None:
        """The model's own drafter, from a token and the state that predicted it to the next."""
        return None

    def assistant(self, draft: nn.Module, target: Description) -> Description | None:
        """The same for another model, if it was made to draft from this one's states and cache."""
        return None

    # The parts of a step, from the outside in.

    def begin(self) -> None:
        """Whatever comes between the embeddings and the first layer."""

    def layers(self) -> None:
        layers = self.guard.child(self.model, "layers")
        count = self.guard.read(len, self.guard.get(layers, "_modules"))
        for index in range(min(count, self.config.num_hidden_layers)):
            first = len(self.builder.layers)
            self.layer(self.own(layers, str(index), "DecoderLayer"), index)
            self._cache_layers.append(range(first, len(self.builder.layers)))

    def layer(self, layer: nn.Module, index: int) -> None:
        hidden, normed, factor = self.hidden, self.normed, self.residual_factor(layer)
        self.norm(layer, self.layer_norms[0], hidden, normed)
        self.mixer(layer, index, normed, hidden, factor)
        self.norm(layer, self.layer_norms[1], hidden, normed)
        self.mlp(layer, normed, hidden, factor)

    def residual_factor(self, layer: nn.Module) -> float:
        return 1.0

    def mixer(
        self, layer: nn.Module, index: int, x: Columns, out: Columns, add: float | None
    ) -> None:
        """What mixes the tokens. Like `mlp`, it writes its result, or adds it `add` times."""
        builder, guard, module = self.builder, self.guard, self.own(layer, "self_attn", "Attention")
        if guard.get(module, "attention_dropout") and guard.get(module, "training"):
            raise guard.decline(module, "drops values; call model.eval()")
        if not guard.get(module, "is_causal"):
            raise guard.decline(module, "is not causal")
        if guard.get(module, "config") is not self.config:
            raise guard.decline(module, "has a config of its own")
        self.check_index(module, index)

        heads = self.project_heads(module, x)
        for name, columns in zip(self.head_norms or (), (heads.queries, heads.keys), strict=False):
            if columns:
                self.norm(module, name, columns, columns)
        self.position(module, index, heads)
        attended = builder.columns("attended", heads.queries.width)
        builder.add(self.attend(module, index, heads, attended))
        if heads.gates:
            builder.add(ops.Gate(heads.gates, attended, attended, "sigmoid"))
        builder.project(module, attended, add=add, **{self.attention_output: out})

    def project_heads(self, module: nn.Module, x: Columns) -> Heads:
        builder = self.builder
        wide, narrow = builder.outputs(module, "q_proj"), builder.outputs(module, "k_proj")
        queries, keys, values = builder.columns("qkv", wide + 2 * narrow).split(
            wide, narrow, narrow
        )
        builder.project(module, x, q_proj=queries, k_proj=keys, v_proj=values)
        return Heads(self.guard.get(module, "head_dim"), queries, keys, values)

    def position(self, module: nn.Module, index: int, heads: Heads) -> None:
        kind = self.config.layer_types[index] if self.has_rope_types else None
        if kind not in self._rope_types:
            self._rope_types.append(kind)
        for columns in filter(None, (heads.queries, heads.keys)):
            self.builder.add(ops.Rope(columns, heads.size, self._rope_types.index(kind)))

    def attend(self, module: nn.Module, index: int, heads: Heads, out: Columns) -> ops.Attention:
        layer, scale = self.cache_layer(module, index, heads), self.guard.get(module, "scaling")
        return ops.Attention(heads.queries, heads.keys, heads.values, out, layer, scale)

    def cache_layer(self, module: nn.Module, index: int, heads: Heads) -> int:
        assert heads.keys
        state = ops.KeysValues(heads.keys.width // heads.size, heads.size, self.window(index))
        return self.builder.add_layer(state)

    def window(self, index: int) -> int | None:
        slides = self.has_layer_types and self.config.layer_types[index] == "sliding_attention"
        return self.config.sliding_window if slides else None

    def mlp(self, layer: nn.Module, x: Columns, out: Columns, add: float | None) -> None:
        blocks.mlp(self.builder, self.own(layer, "mlp", "MLP"), x, out, add)

    def head(self, root: nn.Module) -> ops.Head:
        return self.builder.head(root, "lm_head", self.normed)

    # What the parts are made of.

    def own(self, parent: nn.Module, name: str, suffix: str) -> Any:
        """A replaced child, whose class is the family's own of that name."""
        child = self.guard.replaced(parent, name)
        kind = float_class(type(child))
        if kind.__module__ != self.source.__name__ or not kind.__name__.endswith(suffix):
            raise self.guard.decline(child, f"is a {full_name(kind)}, not its family's {suffix}")
        return child

    def add_embedding(self, argument: str, module: str, width: int) -> Columns:
        columns = self.builder.columns(argument, width)
        self.embeddings.append(Embedding(argument, module, columns))
        return columns

    def norm(self, parent: nn.Module, name: str, x: Columns, out: Columns) -> None:
        module = self.own(parent, name, "RMSNorm")
        if self.guard.get(module, "with_scale") is False:
            raise self.guard.decline(module, "does not use its weight")
        blocks.norm(self.builder, module, x, out, self.norm_offset)

    def convolve(
        self, parent: nn.Module, name: str, x: Columns, out: Columns, function: ops.Activation
    ) -> None:
        """With the weight of a Conv1d, which its parent reads without calling it."""
        builder, module = self.builder, self.guard.child(parent, name)
        weight = builder.vector(module, "weight").squeeze(1)
        layer = builder.add_layer(ops.ConvolutionState(x.width, weight.shape[1] - 1))
        builder.add(ops.Convolve(x, out, layer, weight, builder.bias(module), function))

    def mixture(self, block: nn.Module, x: Columns, normalize: bool) -> Columns:
        """Experts that are routed by a softmax."""
        builder, router = self.builder, self.own(block, "gate", "TopKRouter")
        routing = ops.Routing(self.guard.get(router, "top_k"), normalize)
        experts, mixed = self.own(block, "experts", "Experts"), builder.columns("mixed", x.width)
        logits = blocks.route(builder, router, x)
        builder.add(blocks.experts(builder, experts, routing, x, logits, mixed))
        return mixed

    def shared_mixture(
        self, block: nn.Module, normalize: bool, x: Columns, out: Columns, add: float | None
    ) -> None:
        """The same, beside an expert that every token takes, as much as its gate says."""
        builder, mixed = self.builder, self.mixture(block, x, normalize)
        shared, gate = builder.columns("shared", x.width), builder.columns("shared gate", 1)
        blocks.mlp(builder, self.own(block, "shared_expert", "MLP"), x, shared, None)
        builder.project(block, x, shared_expert_gate=gate)
        builder.add(ops.Gate(gate, shared, shared, "sigmoid"))
        builder.add(ops.Add(shared, mixed))
        self.put(mixed, out, add)

    def put(self, x: Columns, out: Columns, add: float | None) -> None:
        self.builder.add(ops.Scale(x, out) if add is None else ops.Add(x, out, add))

    def check_index(self, module: nn.Module, index: int) -> None:
        if self.guard.get(module, "layer_idx") != index:
            raise self.guard.decline(module, f"uses layer {module.layer_idx} of the cache")

    def finish(self, x: Columns | None, output: Columns, head: ops.Head | None) -> Description:
        builder = self.builder
        rotary = Rotary(builder, self.own(self.model, "rotary_emb", "Embedding"), self._rope_types)
        dtype = torch.float32 if builder.exact else torch.float16
        cache = ops.CacheShape(tuple(builder.layers), dtype)
        program = ops.Program(tuple(builder.operations), x, output, cache, head)
        output_class = getattr(self.source, self.output_class)
        return Description(program, rotary, self.embeddings, self._cache_layers, output_class)

    def _check_code(self) -> None:
        """Checks all the functions that the model's own forward would call."""
        from transformers import cache_utils

        guard = self.guard
        guard.own_methods(self.model)
        blocks.check_functions(guard)
        for name, value in list(vars(self.source).items()):
            if _FUNCTIONS.search(name) and callable(value):
                guard.unpatched(self.source, name)
        for kind, names in _CACHE_METHODS.items():
            for name in names:
                guard.unpatched(getattr(cache_utils, kind), name)

    def _check_config(self) -> None:
        from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

        guard, config = self.guard, self.config
        guard.settings(vars(config))
        attention = config._attn_implementation or "eager"
        if attention not in ("sdpa", "eager"):
            raise Declined(f"its attn_implementation is {attention}")
        guard.unpatched_entry(self.source.ALL_ATTENTION_FUNCTIONS, attention)
        guard.unpatched_entry(ALL_MASK_ATTENTION_FUNCTIONS, attention)
        if getattr(config, "use_bidirectional_attention", None) in (True, "all") or (
            getattr(config, "is_causal", None) is False
        ):
            raise Declined("its attention is not causal")
        if guard.get(self.model, "gradient_checkpointing") and guard.get(self.model, "training"):
            raise Declined("it is training with gradient checkpointing; call model.eval()")
