"""A decoder's operations in float64. It shares no code with bitlathe, and does not use torch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bitlathe_core.testing._case import Array


def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    heads = x.reshape(len(x), -1, len(weight))
    normed: Array = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weight
    return normed.reshape(x.shape)


def rope(heads: Array, positions: Array, frequencies: Array, scaling: float) -> Array:
    """Of [tokens, heads, head_dim], as complex numbers. Angles are rounded to float32."""
    count = len(frequencies)
    angles = (positions[:, None, None] * frequencies).astype(np.float32).astype(float)
    turned = (heads[..., :count] + 1j * heads[..., count : 2 * count]) * np.exp(1j * angles)
    return np.concatenate(
        [turned.real * scaling, turned.imag * scaling, heads[..., 2 * count :]], -1
    )


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    shares: Array = powers / powers.sum(-1, keepdims=True)
    return shares


def capped(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * np.tanh(x / cap)


def scores(queries: Array, keys: Array, scale: float, cap: float | None) -> Array:
    """[tokens, heads, positions], from two of [tokens, heads, head_dim]."""
    shared = keys.repeat(queries.shape[1] // keys.shape[1], 1)
    return capped(np.einsum("thd,phd->thp", queries, shared) * scale, cap)


def attention(scores: Array, values: Array, window: int | None, mask: Array, sinks: Array) -> Array:
    """The scores are those of the last tokens."""
    tokens, heads, length = scores.shape
    out, shared = (
        np.zeros((tokens, heads, values.shape[2])),
        values.repeat(heads // values.shape[1], 1),
    )
    for token, end in enumerate(range(length - tokens + 1, length + 1)):
        seen = [at for at in range(max(0, end - (window or end)), end) if mask[at]]
        if seen:
            shares = softmax(np.column_stack([sinks, scores[token][:, seen]]))[:, 1:]
            out[token] = np.einsum("hp,phd->hd", shares, shared[seen])
    return out


def activate(x: Array, activation: str) -> Array:
    if activation == "identity":
        return x
    inner = np.sqrt(2 / np.pi) * (x + 0.044715 * x**3) if activation == "gelu_tanh" else x / 2
    result: Array = (1 if activation == "sigmoid" else x) * (1 + np.tanh(inner)) / 2
    return result


def clamped_gate(gate: Array, up: Array, alpha: float, limit: float) -> Array:
    gate = np.minimum(gate, limit)
    result: Array = gate * activate(alpha * gate, "sigmoid") * (up.clip(-limit, limit) + 1)
    return result


def highest(ranks: Array, count: int) -> Array:
    """Flags for the highest of each row."""
    flags: Array = ranks >= np.sort(ranks, 1)[:, -count, None]
    return flags


def convolve(inputs: Array, weight: Array) -> Array:
    """Of [tokens, channels]. The first tokens are only a past."""
    columns = zip(inputs.T, weight, strict=True)
    return np.stack([np.correlate(column, taps, "valid") for column, taps in columns], 1)


class DeltaRule(NamedTuple):
    rates: Array
    decay_bias: Array
    key_heads: int

    def run(
        self, state: Array, queries: Array, keys: Array, values: Array, a: Array, b: Array
    ) -> tuple[Array, list[Array]]:
        """The results, and the matrices after each token: S = decay (I - b k k') S + b k v'."""
        (heads, dim, _), results, states = state.shape, [], []
        decays = np.exp(-self.rates * np.logaddexp(0, a + self.decay_bias))[..., None, None]
        strengths = activate(b, "sigmoid")[..., None, None]
        for token, value in enumerate(values.reshape(len(values), heads, 1, -1)):
            query, key = self._unit(queries[token], heads), self._unit(keys[token], heads)
            column = strengths[token] * key.swapaxes(1, 2)
            state = decays[token] * (np.eye(dim) - column @ key) @ state + column @ value
            results.append((query @ state).ravel() / np.sqrt(dim))
            states.append(state)
        return np.stack(results), states

    def _unit(self, x: Array, heads: int) -> Array:
        rows = x.reshape(self.key_heads, 1, -1).repeat(heads // self.key_heads, 0)
        unit: Array = rows / np.sqrt((rows**2).sum(-1, keepdims=True) + 1e-6)
        return unit
