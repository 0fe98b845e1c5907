"""The cases for the operations of `decode` that remember nothing, and the grid of all its cases."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

import numpy as np
import torch

from bitlathe_core import decoder as ops
from bitlathe_core.decoder import Columns
from bitlathe_core.testing import _decoder_oracle as oracle
from bitlathe_core.testing._cache_cases import cache_cases
from bitlathe_core.testing._case import Array, Case, deck, to_torch
from bitlathe_core.testing._decoder_case import DecodeCase, Trial
from bitlathe_core.testing._weight_cases import DTYPES, WIDTHS

Mixture = Literal["plain", "unnormalized", "sigmoid", "clamped"]


@dataclass(frozen=True)
class RowwiseCase(DecodeCase):
    """A norm of each head, a gate and an add."""

    rows: int
    heads: int
    size: int
    activation: ops.Activation

    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial:
        width, offset = self.heads * self.size, float(self.heads % 2)
        x = self.floats(rng, self.rows, 3 * width)
        x[0, 2 * width : 2 * width + 2] = 512, -512  # where an exponential overflows
        x[-1, :width] = 0
        weight = self.floats(rng, self.size)
        a, b, c, normed = Columns(3, 4 * width).split(*[width] * 4)
        operations = (
            ops.RmsNorm(a, normed, self.tensor(weight, device), 1e-3, offset),
            ops.Gate(c, normed, c, self.activation),
            ops.Add(c, b, -0.75),
        )
        first, second, third = np.split(x, 3, 1)
        gated = oracle.activate(third, self.activation)
        gated = gated * oracle.rms_norm(first, weight + offset, 1e-3)
        program = ops.Program(operations, Columns(3, 3 * width), b)
        return Trial(program, x, second - 0.75 * gated, 1e-6)


@dataclass(frozen=True)
class ScalingCase(DecodeCase):
    """Every other run of columns, times each kind of factor, with padding cleared."""

    rows: int
    run: int

    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial:
        rows, width = self.rows, 3 * self.run
        x, weight, single = (self.floats(rng, *it) for it in ((rows, 5 * self.run), (width,), (1,)))
        source, out = Columns(1, 0).split(5 * self.run, width)
        operations = (
            ops.Gather(source, out, self.run, 2 * self.run),
            ops.Scale(out, out, 1.5, self.tensor(weight, device)),
            ops.Scale(out, out, 1, self.tensor(single, device)),
            ops.Gate(Columns(source.start, 1), out, out, "sigmoid"),
            ops.Temperature(out, 0.25, 100),
            ops.ClearPadding(out),
        )
        positions, mask = rng.integers(0, 1000, rows), np.arange(rows + 2) % 4 != 3
        sequence = ops.Sequence(rows, rows, past=2, mask=to_torch(mask, torch.bool, device))
        factors = oracle.activate(x[:, 0], "sigmoid") * (1 + np.log(1 + positions // 100) / 4)
        runs = x.reshape(rows, 5, self.run)[:, ::2].reshape(rows, width)
        expected = 1.5 * runs * weight * single * (factors * mask[2:])[:, None]
        step = ops.Step([sequence], positions.tolist())
        return Trial(ops.Program(operations, source, out), x, expected, 1e-6, step)


@dataclass(frozen=True)
class TokensCase(DecodeCase):
    """Embeddings and a head, for sequences that each want only some of their rows."""

    bits: int | None
    vocabulary: int | None
    cap: float | None

    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial:
        count, x = 150, Columns(2, 72)
        table, rows = self.weight(rng, device, self.bits and self.bits + self.bits % 2, count, 72)
        weight, values = self.weight(rng, device, self.bits, count, 72)
        bias, ids = self.floats(rng, count), [0, count - 1, *rng.integers(0, count, 8).tolist()]
        logits = rows[ids][[3, 7, 8, 9]] @ values.T + bias
        factor = float(1 / logits.std())  # so that the cap bends them, and does not flatten them
        head = ops.Head(x, weight, self.tensor(bias, device), factor, self.cap)
        sequences = [ops.Sequence(*it) for it in ((4, 4, 1), (2, 0, 0), (1, 1, 0), (3, 3, 3))]
        return Trial(
            ops.Program((ops.Embed(x, table),), None, x, head=head),
            None,
            rows[ids][[0, 1, 2, 3, 6, 7, 8, 9]],
            self.linear_error(),
            ops.Step(sequences, [0] * 10, ids, self.vocabulary),
            oracle.capped(logits * factor, self.cap)[:, : self.vocabulary],
        )


@dataclass(frozen=True)
class ProjectCase(DecodeCase):
    """Weights of several widths on one input, and a low-rank term that is added to the first."""

    rows: int
    k: int
    widths: tuple[int | None, ...]
    rank: int

    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial:
        x = self.floats(rng, self.rows, self.k)
        x[:, 5] *= 64
        sizes = [(67, 16, 130)[i % 3] for i in range(len(self.widths))]
        source, low, *outs = Columns(0, 0).split(self.k, self.rank, *sizes)
        projections, expected = [], []
        for bits, out in zip(self.widths, outs, strict=True):
            weight, values = self.weight(rng, device, bits, out.width, self.k)
            bias = self.floats(rng, out.width) * (out.width % 2)
            tensor = self.tensor(bias, device) if out.width % 2 else None
            projections.append(ops.Projection(source, out, weight, tensor))
            expected.append(x @ values.T + bias)
        a, a_values = self.weight(rng, device, None, self.rank, self.k)
        b, b_values = self.weight(rng, device, None, outs[0].width, self.rank)
        expected[0] += -0.5 * x @ a_values.T @ b_values.T
        operations = (
            ops.Project((*projections, ops.Projection(source, low, a))),
            ops.Project((ops.Projection(low, outs[0], b, None, -0.5),)),
        )
        program = ops.Program(operations, source, Columns(outs[0].start, sum(sizes)))
        return Trial(program, x, np.concatenate(expected, 1), self.linear_error())


@dataclass(frozen=True)
class ExpertsCase(DecodeCase):
    rows: int
    bits: int | None
    top_k: int
    activation: ops.Activation
    mixture: Mixture = "plain"

    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial:
        hidden, inner, count = 136, 144, 5
        logits = rng.permuted(np.tile(np.arange(count) / 2, (self.rows, 1)), axis=1)
        x = self.floats(rng, self.rows, hidden)
        gate_up, down = (
            [self.weight(rng, device, self.bits, *shape) for _ in range(count)]
            for shape in ((2 * inner, hidden), (hidden, inner))
        )
        routing, shares = self._routing(rng, device, logits)
        source, scores, out = Columns(0, 0).split(hidden, count, hidden)
        weights = [tuple(weight for weight, _ in side) for side in (gate_up, down)]
        operation = ops.Experts(
            source, scores, out, weights[0], weights[1], routing, self.activation
        )
        is_clamped = self.mixture == "clamped"
        biases = [self.floats(rng, count, size) * is_clamped for size in (2 * inner, hidden)]
        limit = float(2 * (x @ gate_up[0][1].T).std())
        if is_clamped:
            operation = operation._replace(
                clamped=ops.ClampedGate(1.7, limit),
                gate_up_bias=self.tensor(biases[0], device),
                down_bias=self.tensor(biases[1], device),
            )

        expected = np.zeros_like(x)
        for expert in range(count):
            both = x @ gate_up[expert][1].T + biases[0][expert]
            if is_clamped:
                gated = oracle.clamped_gate(both[:, ::2], both[:, 1::2], 1.7, limit)
            else:
                gated = oracle.activate(both[:, :inner], self.activation) * both[:, inner:]
            expected += shares[:, expert, None] * (gated @ down[expert][1].T + biases[1][expert])
        program = ops.Program((operation,), Columns(0, hidden + count), out)
        return Trial(program, np.concatenate([x, logits], 1), expected, 2 * self.linear_error())

    def _routing(
        self, rng: np.random.Generator, device: torch.device, logits: Array
    ) -> tuple[ops.Routing, Array]:
        """With each row's share of each expert."""
        if self.mixture != "sigmoid":
            routing = ops.Routing(self.top_k, normalize=self.mixture != "unnormalized")
            shares = oracle.softmax(logits) * oracle.highest(logits, self.top_k)
            return routing, shares / (shares.sum(1, keepdims=True) if routing.normalize else 1)
        bias, factors = np.array([0, 0.25, -0.125, 0, 0.5]), self.floats(rng, logits.shape[1])
        tensors = self.tensor(bias, device), self.tensor(factors, device)
        routing = ops.Routing(self.top_k, True, "sigmoid", tensors[0], 0.25, 1.5, tensors[1])
        scores = oracle.activate(logits, "sigmoid")
        shares = scores * oracle.highest(scores + bias, self.top_k)
        return routing, shares / (shares.sum(1, keepdims=True) + 0.25) * 1.5 * factors


def decode_cases(full: bool) -> Iterator[Case]:
    dtypes, flags = deck((torch.float32, *DTYPES)), deck((False, False, True))
    activations: Iterator[ops.Activation] = deck(get_args(ops.Activation))
    widths, ranks = deck((*WIDTHS, 4, None)), deck((1, 8, 19))
    for _ in range(8 if full else 1):
        for rows, (heads, size) in product((1, 40), ((1, 5), (3, 64), (2, 333))):
            yield RowwiseCase(next(dtypes), next(flags), rows, heads, size, next(activations))
        for rows, run in ((1, 3), (40, 64), (7, 21)):
            yield ScalingCase(next(dtypes), next(flags), rows, run)
        for vocabulary, cap in product((None, 1, 70), (None, 2.0)):
            yield TokensCase(next(dtypes), next(flags), next(widths), vocabulary, cap)

        for rows, k in product((1, 2, 3, 8, 25, 101), (100, 576)):
            mix = next(widths), 4, 4, next(widths)
            yield ProjectCase(next(dtypes), next(flags), rows, k, mix, next(ranks))
        for bits in WIDTHS:
            yield ProjectCase(torch.float32, False, 1, 576, (bits, bits), next(ranks))

        counts = deck((1, 2, 3))
        gates: Iterator[ops.Activation] = deck(("silu", "gelu_tanh"))
        for rows, mixture in product((1, 2, 30), get_args(Mixture)):
            settings = next(widths), next(counts), next(gates), mixture
            yield ExpertsCase(next(dtypes), next(flags), rows, *settings)
        yield from cache_cases(dtypes, flags)
