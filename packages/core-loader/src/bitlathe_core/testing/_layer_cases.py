"""Cases at the shapes of real layers, and for routed experts. `bitlathe verify` runs them.

A kernel picks its tiles by size, so the grid's small weights never reach those that models use.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

from bitlathe_core.contract import Call, DequantizeCall, EmbeddingCall, Kernel, LinearCall, Parts
from bitlathe_core.format import StoredWeight
from bitlathe_core.testing import _oracle
from bitlathe_core.testing._cache_cases import AttentionCase, RecurrentCase
from bitlathe_core.testing._case import (
    Array,
    Case,
    assert_within,
    deck,
    rounded,
    run,
    to_numpy,
    to_torch,
)
from bitlathe_core.testing._decoder_cases import ProjectCase
from bitlathe_core.testing._weight_cases import DTYPES, WIDTHS, WeightCase

PERIOD = 131
"""A large weight repeats this many rows, which keeps the oracle cheap. It divides no tile."""

SHAPES = ((1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336), (8192, 8192), (1536, 576))
"""[N, K] in Llama 3 8B and 70B, and in SmolLM2 135M."""
VOCABULARY = 49152, 576


@dataclass(frozen=True)
class _RepeatingCase(WeightCase):
    def repeating_weight(
        self, rng: np.random.Generator, kernel: Kernel, device: torch.device
    ) -> tuple[_oracle.Weight, Parts]:
        """One period of a weight that 16 bits hold, and all of it in the kernel's layout."""
        n, k = self.shape
        weight = replace(self, shape=(min(n, PERIOD), k)).weight(rng, lossless=True)
        rows = torch.arange(n) % PERIOD
        codes = torch.from_numpy(weight.packed_codes())
        factors = (torch.from_numpy(it).to(self.scales) for it in (weight.scales, weight.offsets))
        stored = StoredWeight(*(part[rows].to(device) for part in (codes, *factors)))
        return weight, kernel.layout.pack(stored, self.info)

    def activations(self, rng: np.random.Generator, rows: int) -> Array:
        """-m, 0 and m, which any symmetric rounding keeps, so that one wrong term shows."""
        x: Array = rng.integers(-1, 2, (rows, self.shape[1])) * rng.integers(32, 128, (rows, 1))
        return x / 256

    def product(self, x: Array, weight: _oracle.Weight, bias: Array) -> tuple[Array, Array]:
        """The expected result and its allowed error, for a bias of one period."""
        expected, allowed = _oracle.linear(x, weight, bias, self.dtype, False, True)
        columns = np.arange(self.shape[0]) % PERIOD
        return expected[:, columns], allowed[:, columns]


@dataclass(frozen=True)
class LayerCase(_RepeatingCase):
    rows: int
    bias: bool

    def call(self, device: torch.device) -> LinearCall:
        return LinearCall(device, self.dtype, self.rows, self.info, False)

    def check(self, kernel: Kernel, device: torch.device) -> None:
        n, rng = self.shape[0], self.generator()
        weight, parts = self.repeating_weight(rng, kernel, device)
        x = self.activations(rng, self.rows)
        bias = rounded(rng.standard_normal(len(weight.codes)) * self.bias, self.dtype)
        bias_in = to_torch(np.resize(bias, n), self.dtype, device) if self.bias else None
        arguments = to_torch(x, self.dtype, device, margin=64), parts, bias_in
        out = run(kernel, arguments, (self.rows, n), self.dtype, device)
        assert_within(kernel, to_numpy(out), *self.product(x, weight, bias))


@dataclass(frozen=True)
class TableCase(_RepeatingCase):
    """Looks up `count` rows, or with None dequantizes them all."""

    count: int | None

    def call(self, device: torch.device) -> Call:
        kind = DequantizeCall if self.count is None else EmbeddingCall
        return kind(device, self.dtype, self.info)

    def check(self, kernel: Kernel, device: torch.device) -> None:
        (n, k), rng = self.shape, self.generator()
        weight, parts = self.repeating_weight(rng, kernel, device)
        rows = np.linspace(0, n - 1, self.count or n).round().astype(np.int64)
        indices = [] if self.count is None else [to_torch(rows, torch.int64, device)]
        out = run(kernel, (*indices, parts), (len(rows), k), self.dtype, device)
        expected, allowed = _oracle.dequantize(weight, self.dtype)
        assert_within(kernel, to_numpy(out), expected[rows % PERIOD], allowed[rows % PERIOD])


@dataclass(frozen=True)
class ExpertsCase(_RepeatingCase):
    """For a kernel that has `run_experts`."""

    counts: tuple[int, ...]
    """The rows of each expert."""
    spare: int
    """The rows after those."""

    def call(self, device: torch.device) -> LinearCall:
        return LinearCall(device, self.dtype, sum(self.counts) + self.spare, self.info, False)

    def check(self, kernel: Kernel, device: torch.device) -> None:
        assert kernel.run_experts is not None, f"{kernel.name} has no run_experts"
        rng, ends = self.generator(), np.cumsum(self.counts)
        x = self.activations(rng, sum(self.counts) + self.spare)
        expected, allowed = np.zeros((2, len(x), self.shape[0]))
        _, idle = self.repeating_weight(rng, kernel, device)
        experts = [idle] * len(ends)
        for expert in np.flatnonzero(self.counts):
            weight, experts[expert] = self.repeating_weight(rng, kernel, device)
            own = slice(ends[expert] - self.counts[expert], ends[expert])
            expected[own], allowed[own] = self.product(x[own], weight, np.zeros(1))
        arguments = (
            to_torch(x, self.dtype, device, 64),
            to_torch(ends, torch.int32, device),
            experts,
        )
        routed = Kernel(f"{kernel.name} for experts", kernel.run_experts)
        out = run(routed, arguments, expected.shape, self.dtype, device)
        assert_within(routed, to_numpy(out), expected, allowed)


def layer_cases(shrink: int = 1) -> Iterator[Case]:
    """`shrink` divides each size, for a device that is emulated."""

    def smaller(shape: tuple[int, int]) -> tuple[int, int]:
        return shape[0] // shrink, shape[1] // shrink

    half = torch.float16
    dtypes, groups, biases = deck(DTYPES[1:]), deck((32, 64, 128)), deck((False, True))
    for shape, rows in product(SHAPES, (1, 16, 32, 300)):
        yield LayerCase(4, next(groups), smaller(shape), next(dtypes), half, rows, next(biases))
    for bits, (dtype, rows) in product(WIDTHS, zip(DTYPES, (3, 1, 40), strict=True)):
        yield LayerCase(bits, next(groups), smaller(SHAPES[1]), dtype, half, rows, next(biases))
    for dtype in DTYPES:
        yield LayerCase(4, 64, smaller(VOCABULARY), dtype, half, 1, False)
        yield TableCase(4, 64, smaller(VOCABULARY), dtype, half, 300)
        yield TableCase(4, 64, smaller(SHAPES[0]), dtype, half, None)
        # One token in Qwen3 30B-A3B, and a prompt in a model with a few experts.
        yield ExpertsCase(4, 64, smaller((1536, 2048)), dtype, half, (1, *[0] * 15) * 8, 0)
        yield ExpertsCase(4, 64, smaller(SHAPES[1]), dtype, half, (70, 0, 1, 129), 3)
        # A step of Llama 3 8B at a long context, and a prompt.
        for past, rows in ((max(1, 4000 // shrink), 1), (0, max(2, 200 // shrink))):
            yield ProjectCase(dtype, False, rows, SHAPES[1][1] // shrink, (4, 4, 6), 16)
            yield AttentionCase(dtype, False, (32, 8), 128, ((past, rows),), None)
            # And of Qwen3.5.
            yield RecurrentCase(dtype, False, (2, 4, 128, 128), 4, ((0, min(rows, 40), 0),))
