"""The operations of a program. Each has `fits`, which says whether its operands suit each other.

An operation may write the very columns that it reads, unless `fits` says otherwise.
"""

from __future__ import annotations

from itertools import combinations
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from bitlathe_core.decoder._cache import (
    CacheShape,
    ConvolutionState,
    DeltaState,
    KeysValues,
    LayerState,
)
from bitlathe_core.decoder._operands import Columns, Quantized, Weight, is_floats, is_weight

Activation = Literal["silu", "gelu_tanh", "sigmoid", "identity"]

_ACTIVATIONS = get_args(Activation)
_MOST_TAPS = 16


class Embed(NamedTuple):
    """The row of the weight that each of the step's `token_ids` names."""

    out: Columns
    weight: Weight

    def fits(self, cache: CacheShape) -> bool:
        has_perm = isinstance(self.weight, Quantized) and self.weight.perm is not None
        return is_weight(self.weight, self.weight.shape[0], self.out.width) and not has_perm


class RmsNorm(NamedTuple):
    """Normalizes each `len(weight)` columns of x, and multiplies them by `offset + weight`."""

    x: Columns
    out: Columns
    weight: Tensor
    epsilon: float
    offset: float = 0.0

    def fits(self, cache: CacheShape) -> bool:
        size = self.weight.numel()
        return is_floats(self.weight, size) and _match(self.x, self.out) and not self.x.width % size


class Projection(NamedTuple):
    """`x @ weight.T + bias`. With a factor, as for a residual, `out` gains that multiple of it."""

    x: Columns
    out: Columns
    weight: Weight
    bias: Tensor | None = None
    factor: float | None = None


class Project(NamedTuple):
    """Projections that run at once. None writes what another reads or writes."""

    projections: tuple[Projection, ...]

    def fits(self, cache: CacheShape) -> bool:
        parts = self.projections
        return (
            all(is_weight(it.weight, it.out.width, it.x.width) for it in parts)
            and all(is_floats(it.bias, it.out.width) for it in parts)
            and all(a.out.is_apart_from(b.x) for a in parts for b in parts)
            and all(a.out.is_apart_from(b.out) for a, b in combinations(parts, 2))
        )


class Rope(NamedTuple):
    """Turns the pairs (i, F + i) of each head in place, by a sequence's F frequencies."""

    x: Columns
    head_dim: int
    rotation: int = 0

    def fits(self, cache: CacheShape) -> bool:
        return self.rotation >= 0 < self.head_dim and self.x.width % self.head_dim == 0


class Temperature(NamedTuple):
    """`x *= 1 + growth * log(1 + position // period)`"""

    x: Columns
    growth: float
    period: int

    def fits(self, cache: CacheShape) -> bool:
        return self.period > 0


class Attention(NamedTuple):
    """Adds the keys and values to a layer of the cache, and attends causally within its window.

    With no keys and values it reads what is already there, as from an earlier operation.
    Consecutive queries share a head of the cache. A query that sees nothing gives zeros.
    """

    queries: Columns
    keys: Columns | None
    values: Columns | None
    out: Columns
    layer: int
    scale: float
    cap: float | None = None
    """Scores become `cap * tanh(score / cap)`."""
    sinks: Tensor | None = None
    """For each query head, the score of one more position, whose value is zero."""

    def fits(self, cache: CacheShape) -> bool:
        if not isinstance(state := _state(cache, self.layer), KeysValues):
            return False
        width = state.heads * state.head_dim
        return (
            {it and it.width for it in (self.keys, self.values)} in ({width}, {None})
            and self.queries.width == self.out.width
            and self.queries.width % width == 0
            and (self.cap is None or self.cap > 0)
            and is_floats(self.sinks, self.queries.width // state.head_dim)
        )


class Convolve(NamedTuple):
    """A causal convolution of each column over the positions, and then an activation."""

    x: Columns
    out: Columns
    layer: int
    weight: Tensor
    """[channels, taps]. The last tap multiplies the token's own input."""
    bias: Tensor | None
    activation: Activation

    def fits(self, cache: CacheShape) -> bool:
        state = _state(cache, self.layer)
        return (
            isinstance(state, ConvolutionState)
            and self.x.width == self.out.width == state.channels
            and self.x.is_apart_from(self.out)
            and state.length < _MOST_TAPS
            and is_floats(self.weight, state.channels, state.length + 1)
            and is_floats(self.bias, state.channels)
            and self.activation in _ACTIVATIONS
        )


class DeltaRule(NamedTuple):
    """The gated delta rule. For each token and head, with that head's matrix S:

        q, k = each divided by sqrt(its sum of squares + 1e-6), and q also by sqrt(key_dim)
        S *= exp(-exp(log_rates) * softplus(decays + decay_bias))
        S += outer(k, (v - k @ S) * sigmoid(strengths))
        out = q @ S

    Consecutive heads share a head of queries and keys.
    """

    queries: Columns
    keys: Columns
    values: Columns
    decays: Columns
    strengths: Columns
    out: Columns
    layer: int
    log_rates: Tensor
    decay_bias: Tensor

    def fits(self, cache: CacheShape) -> bool:
        state = _state(cache, self.layer)
        return (
            isinstance(state, DeltaState)
            and state.heads % state.key_heads == 0
            and self.queries.width == self.keys.width == state.key_heads * state.key_dim
            and self.values.width == self.out.width == state.heads * state.value_dim
            and self.decays.width == self.strengths.width == state.heads
            and all(self.out.is_apart_from(it) for it in self[:5])
            and is_floats(self.log_rates, state.heads)
            and is_floats(self.decay_bias, state.heads)
        )


class Gate(NamedTuple):
    """`activation(x) * up`. x may have a single column, which then gates them all."""

    x: Columns
    up: Columns
    out: Columns
    activation: Activation

    def fits(self, cache: CacheShape) -> bool:
        return (
            _match(self.up, self.out)
            and (_match(self.x, self.out) or self.x.width == 1)
            and self.activation in _ACTIVATIONS
        )


class Routing(NamedTuple):
    """How a row's logits choose `top_k` experts, and weigh them. Ties go to the first."""

    top_k: int
    normalize: bool
    """Whether the chosen scores are scaled to add up to 1."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: Tensor | None = None
    """Added to the scores for choosing, but not for weighing."""
    epsilon: float = 0.0
    """Added to the sum that normalizes."""
    factor: float = 1.0
    expert_factors: Tensor | None = None


class ClampedGate(NamedTuple):
    """`g * sigmoid(alpha * g) * (u + 1)`, with g at most `limit` and u within it either way.

    The outputs of `gate_up` are then g and u in turn.
    """

    alpha: float
    limit: float


class Experts(NamedTuple):
    """The weighted sum of the chosen experts' gated MLPs."""

    x: Columns
    logits: Columns
    out: Columns
    gate_up: tuple[Weight, ...]
    """Its outputs are the gates, and then what they multiply."""
    down: tuple[Weight, ...]
    routing: Routing
    activation: Activation
    clamped: ClampedGate | None = None
    """Takes the activation's place."""
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def fits(self, cache: CacheShape) -> bool:
        count, routing = self.logits.width, self.routing
        if not 0 < routing.top_k <= count == len(self.gate_up) == len(self.down):
            return False
        inner = self.down[0].shape[-1]
        return (
            all(is_weight(it, self.out.width, inner) for it in self.down)
            and all(is_weight(it, 2 * inner, self.x.width) for it in self.gate_up)
            and is_floats(self.gate_up_bias, count, 2 * inner)
            and is_floats(self.down_bias, count, self.out.width)
            and is_floats(routing.choice_bias, count)
            and is_floats(routing.expert_factors, count)
            and routing.scoring in ("softmax", "sigmoid")
            and self.activation in _ACTIVATIONS
        )


class Add(NamedTuple):
    """`out += factor * x`"""

    x: Columns
    out: Columns
    factor: float = 1.0

    def fits(self, cache: CacheShape) -> bool:
        return _match(self.x, self.out)


class Scale(NamedTuple):
    """`x * factor * weight`. The weight has one value, or one for each column."""

    x: Columns
    out: Columns
    factor: float = 1.0
    weight: Tensor | None = None

    def fits(self, cache: CacheShape) -> bool:
        return _match(self.x, self.out) and any(
            is_floats(self.weight, size) for size in (1, self.x.width)
        )


class Gather(NamedTuple):
    """Copies the first `run` of every `stride` columns of x, which ends with the last run."""

    x: Columns
    out: Columns
    run: int
    stride: int

    def fits(self, cache: CacheShape) -> bool:
        return (
            0 < self.run <= self.stride
            and self.out.width % self.run == 0
            and self.x.width == (self.out.width // self.run - 1) * self.stride + self.run
            and self.x.is_apart_from(self.out)
        )


class ClearPadding(NamedTuple):
    """Zeroes the rows that their sequence's mask hides."""

    x: Columns

    def fits(self, cache: CacheShape) -> bool:
        return True


class Head(NamedTuple):
    """The logits, after all operations: `(x @ weight.T + bias) * factor`, and then the cap."""

    x: Columns
    weight: Weight
    bias: Tensor | None = None
    factor: float = 1.0
    cap: float | None = None
    """Logits become `cap * tanh(logit / cap)`."""

    def fits(self, cache: CacheShape) -> bool:
        count = self.weight.shape[0]
        return (
            is_weight(self.weight, count, self.x.width)
            and is_floats(self.bias, count)
            and (self.cap is None or self.cap > 0)
        )


Operation = (
    Embed
    | RmsNorm
    | Project
    | Rope
    | Temperature
    | Attention
    | Convolve
    | DeltaRule
    | Gate
    | Experts
    | Add
    | Scale
    | Gather
    | ClearPadding
)

OPERATIONS = (*(kind.__name__ for kind in get_args(Operation)), "Head")
"""The names that a backend may list in `decode_operations`."""


def _state(cache: CacheShape, layer: int) -> LayerState | None:
    return cache.layers[layer] if 0 <= layer < len(cache.layers) else None


def _match(x: Columns, out: Columns) -> bool:
    """Whether an operation on each column can go from one to the other."""
    return x.width == out.width and (x == out or x.is_apart_from(out))
