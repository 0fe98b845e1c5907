"""The cases for `decode`: small programs, each around one kind of operation."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from bitlathe_core import decoder as ops
from bitlathe_core.contract import STORED, Kernel
from bitlathe_core.decoder import PAGE, Columns
from bitlathe_core.testing import _decoder_oracle as oracle
from bitlathe_core.testing._case import (
    Array,
    Case,
    assert_within,
    deck,
    rounded,
    run,
    snapshot,
    to_numpy,
    to_torch,
)
from bitlathe_core.testing._oracle import SIGMAS, roundoff, with_output_rounding
from bitlathe_core.testing._weight_cases import DTYPES, WIDTHS, DequantizeCase

_NO_STEP = ops.Step([], [], [])


class Trial(NamedTuple):
    program: ops.Program
    x: Array
    expected: Array
    error: float
    """The relative error that a row may have."""
    step: ops.Step = _NO_STEP


@dataclass(frozen=True)
class DecodeCase(Case):
    dtype: torch.dtype
    exact: bool

    @abstractmethod
    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial: ...

    def call(self, device: torch.device) -> ops.DecodeCall:
        program = self.trial(self.generator(), device).program
        return ops.DecodeCall(device, self.dtype, self.exact, program)

    def check(self, kernel: Kernel, device: torch.device) -> None:
        program, x, expected, error, step = self.trial(self.generator(), device)
        before = _past(program, step)
        stepping = replace(kernel, run=lambda x: kernel.run(x, step))
        arguments = (to_torch(x, self.dtype, device, 65),)
        out = run(stepping, arguments, expected.shape, self.dtype, device)
        assert _past(program, step) == before, f"{kernel.name} changed the cache's past"
        typical = np.sqrt((expected**2).mean(1, keepdims=True))
        allowed = error * (SIGMAS * typical + np.abs(expected))
        assert_within(
            kernel, to_numpy(out), expected, with_output_rounding(allowed, expected, self.dtype)
        )

    def linear_error(self, rows: int) -> float:
        """Of one product. One row keeps its activations to about 16 bits."""
        return 1e-5 if self.exact else 1e-4 if rows == 1 else 1e-2

    def floats(self, rng: np.random.Generator, *shape: int) -> Array:
        return rounded(rng.standard_normal(shape), self.dtype)

    def weight(
        self, rng: np.random.Generator, device: torch.device, bits: int | None, n: int, k: int
    ) -> tuple[ops.Weight, Array]:
        """A weight and its values. Without bits it is dense, and odd widths have a perm."""
        if bits is None:
            values = rounded(rng.standard_normal((n, k)) / 8, self.dtype)
            return to_torch(values, self.dtype, device, 65), values
        case = DequantizeCase(bits, (64, 32, 16)[bits % 3], (n, k), self.dtype, DTYPES[bits % 3])
        weight = case.weight(rng)
        parts = case.pack(weight, Kernel("stored", torch.clone), device)
        order = rng.permutation(k) if bits % 2 else np.arange(k)
        perm = to_torch(order, torch.int32, device) if bits % 2 else None
        return ops.Quantized(case.info, STORED, parts, perm), weight.values()[:, order.argsort()]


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
            ops.RmsNorm(a, normed, to_torch(weight, self.dtype, device, 65), 1e-3, offset),
            ops.Gate(c, normed, c, self.activation),
            ops.Add(c, b),
        )
        first, second, third = np.split(x, 3, 1)
        up = oracle.rms_norm(first, weight + offset, 1e-3)
        program = ops.Program(operations, Columns(3, 3 * width), b)
        return Trial(program, x, second + oracle.gate(third, up, self.activation), 1e-6)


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
            tensor = to_torch(bias, self.dtype, device, 65) if out.width % 2 else None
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
        return Trial(program, x, np.concatenate(expected, 1), self.linear_error(self.rows))


@dataclass(frozen=True)
class ExpertsCase(DecodeCase):
    rows: int
    bits: int | None
    top_k: int
    activation: ops.Activation

    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial:
        hidden, inner, count, normalize = 136, 144, 5, self.top_k != 3
        logits = rng.permuted(np.tile(np.arange(count) / 2, (self.rows, 1)), axis=1)
        x = self.floats(rng, self.rows, hidden)
        shapes = (2 * inner, hidden), (hidden, inner)
        gate_up, down = (
            [self.weight(rng, device, self.bits, *shape) for _ in range(count)] for shape in shapes
        )
        columns = Columns(0, 0).split(hidden, count, hidden)
        weights = (tuple(weight for weight, _ in side) for side in (gate_up, down))
        settings = self.top_k, normalize, self.activation
        source, scores, out = columns
        operation = ops.Experts(source, scores, out, next(weights), next(weights), *settings)
        values = [(a, b) for (_, a), (_, b) in zip(gate_up, down, strict=True)]
        return Trial(
            ops.Program((operation,), Columns(0, hidden + count), out),
            np.concatenate([x, logits], 1),
            oracle.experts(x, logits, values, *settings),
            2 * self.linear_error(self.rows),
        )


@dataclass(frozen=True)
class AttentionCase(DecodeCase):
    """RoPE, and attention in the second layer of a cache whose unused parts are NaN."""

    heads: tuple[int, int]
    """Of queries, and of keys."""
    head_dim: int
    sequences: tuple[tuple[int, int], ...]
    """The past and the new tokens of each."""
    window: int | None
    padded: bool

    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial:
        (heads, kv_heads), dim = self.heads, self.head_dim
        shape = ops.CacheShape(2, kv_heads, dim)
        kept = torch.float32 if self.exact else torch.float16
        q, k, v, out = Columns(0, 0).split(heads * dim, kv_heads * dim, kv_heads * dim, heads * dim)
        operations = (
            ops.Rope(Columns(0, k.end), dim, 1),
            ops.Attention(q, k, v, out, 1, dim**-0.5, self.window),
        )
        count = dim // 2 if heads % 2 else dim // 3
        frequencies = rounded(0.8 ** np.arange(count), self.dtype)
        rotation = ops.Rotation(to_torch(frequencies, self.dtype, device, 65), 1.125)
        step = ops.Step([], [], [ops.Rotation(torch.zeros(1, device=device)), rotation])

        inputs, expected = [], []
        for past, tokens in self.sequences:
            x = self.floats(rng, tokens, heads + 2 * kv_heads, dim)
            positions = past + np.arange(tokens) + rng.integers(0, 1000)
            turned = oracle.rope(x[:, :-kv_heads], positions, frequencies, 1.125)
            old = rounded(rng.standard_normal((2, past, kv_heads, dim)), kept)
            mask = np.ones(past + tokens, dtype=bool)
            if self.padded:
                mask = rng.random(len(mask)) < 0.9
                mask[: len(mask) // 3] = False
            keys = np.concatenate([old[0], turned[:, heads:]])
            values = np.concatenate([old[1], x[:, -kv_heads:]])
            seen = oracle.attention(turned[:, :heads], keys, values, dim**-0.5, self.window, mask)
            inputs.append(x.reshape(tokens, -1))
            expected.append(seen.reshape(tokens, -1))
            old[:, : max(0, past + 1 - self.window) if self.window else 0] = np.nan
            pages = [to_torch(page, kept, device) for page in _pages(old, len(mask), shape)]
            given = to_torch(mask, torch.bool, device) if self.padded else None
            step.sequences.append(ops.Sequence(tokens, past, pages, given))
            step.positions.extend(positions.tolist())
        program = ops.Program(operations, Columns(0, v.end), out, shape)
        error = max(2e-6, 2 * roundoff(kept))
        return Trial(program, np.concatenate(inputs), np.concatenate(expected), error, step)


def _past(program: ops.Program, step: ops.Step) -> list[bytes]:
    """The positions that the cache held before the step, and the layer that it does not use."""
    kept = []
    for sequence in step.sequences:
        assert program.cache is not None
        for side in zip(*map(program.cache.views, sequence.pages), strict=True):
            unused, used = torch.cat(side, 2)
            kept += [unused, used[:, : sequence.past]]
    return snapshot(kept)


def _pages(old: Array, length: int, shape: ops.CacheShape) -> Array:
    """Lays out [keys and values, positions, heads, head_dim] as the second layer."""
    count, width = -(-length // PAGE), shape.page[-1] // PAGE
    padded = np.full((2, count * PAGE, shape.heads, width), np.nan)
    padded[:, : old.shape[1], :, : shape.head_dim] = old
    keys, values = padded.reshape(2, count, PAGE, shape.heads, width)
    pages = np.full((count, *shape.page), np.nan)
    pages[:, 1, :, 0] = keys.transpose(0, 2, 3, 1).reshape(count, shape.heads, -1)
    pages[:, 1, :, 1] = values.transpose(0, 2, 1, 3).reshape(count, shape.heads, -1)
    return pages


def decode_cases(full: bool) -> Iterator[Case]:
    dtypes, flags = deck((torch.float32, *DTYPES)), deck((False, False, True))
    activations: Iterator[ops.Activation] = deck(("silu", "gelu_tanh"))
    for _ in range(8 if full else 1):
        for rows, (heads, size) in product((1, 40), ((1, 5), (3, 64), (2, 333))):
            yield RowwiseCase(next(dtypes), next(flags), rows, heads, size, next(activations))

        widths, ranks = deck((*WIDTHS, 4, None)), deck((1, 8, 19))
        for rows, k in product((1, 2, 3, 8, 25, 101), (100, 576)):
            mix = next(widths), 4, 4, next(widths)
            yield ProjectCase(next(dtypes), next(flags), rows, k, mix, next(ranks))
        for bits in WIDTHS:
            yield ProjectCase(torch.float32, False, 1, 576, (bits, bits), next(ranks))

        for rows, top_k in product((1, 2, 30), (1, 2, 3)):
            yield ExpertsCase(
                next(dtypes), next(flags), rows, next(widths), top_k, next(activations)
            )

        groupings = deck(((1, 1), (2, 1), (9, 3), (8, 2), (5, 1), (6, 1), (14, 2)))
        dims, paddings = deck((6, 16, 40, 64, 80, 128)), deck((False, True))
        batches = (
            *(((past, 1),) for past in (0, 63, 64, 600)),
            ((0, 130),),
            ((61, 4), (320, 3), (0, 1), (100, 37)),
        )
        for sequences, window in product(batches, (None, 5, 70)):
            settings = next(groupings), next(dims), sequences, window, next(paddings)
            yield AttentionCase(next(dtypes), next(flags), *settings)
