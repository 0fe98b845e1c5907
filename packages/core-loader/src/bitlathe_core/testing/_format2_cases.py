"""The cases of _weight_cases.py again, for tables and two-level scales."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from bitlathe_core.format import Encoding, StoredWeight, WeightInfo
from bitlathe_core.testing import _oracle
from bitlathe_core.testing._case import Array, Case, deck, rounded, to_torch
from bitlathe_core.testing._weight_cases import (
    DTYPES,
    ROWS,
    SHAPES,
    WIDTHS,
    DequantizeCase,
    EmbeddingCase,
    Inputs,
    LinearCase,
    WeightCase,
)


def _table(name: str, bits: int) -> tuple[float, ...]:
    """Entries below 1 that a byte holds, or 5 bits if narrow. Uneven ones are in no order."""
    if name == "even":
        return tuple((2 ** (bits - 1) - 1 - code) / 2**bits for code in range(2**bits))
    if name == "narrow":
        return tuple((code * 7 % 23 - 11) / 16 for code in range(2**bits))
    entries = [-127, *np.random.default_rng(bits).integers(-100, 100, 2**bits - 1).tolist()]
    return tuple(entry / 128 for entry in entries)


ENCODINGS = {
    "zero": (None, True, 0),
    "even": ("even", True, 0),
    "table": ("uneven", True, 0),
    "table+offsets": ("uneven", False, 0),
    "narrow-table": ("narrow", True, 0),
    "blocks": (None, False, 8),
    "zero+blocks": (None, True, 3),
    "table+blocks": ("uneven", True, 16),
    "even+offsets+rows": ("even", False, 1000),
}
"""The kind of table, whether offsets are left out, and the groups of a block."""


@dataclass
class _TwoLevel(_oracle.Weight):
    factors: tuple[Array, ...] = ()
    """Of the scales and of the offsets."""
    multiples: tuple[Array, ...] = ()


class _Encoded(WeightCase):
    encoding: str

    @property
    def info(self) -> WeightInfo:
        table, has_zero, block_groups = ENCODINGS[self.encoding]
        zero = None if not has_zero else 0 if table else 2 ** (self.bits - 1)
        entries = None if table is None else _table(table, self.bits)
        return super().info.encoded(Encoding(entries, zero, block_groups))

    def weight(self, rng: np.random.Generator, lossless: bool = False) -> _oracle.Weight:
        info, (table, zero, block_groups) = self.info, self.info.encoding
        size, unit = (info.n, info.groups), 1 if table else 2.0**-self.bits
        block = np.arange(info.groups) // (block_groups or 1)
        factors = np.stack([unit * 2.0 ** rng.integers(-5, -2, (info.n, block[-1] + 1))] * 2)
        if lossless:
            first = rng.choice([1, 2, 4, -1, -2, 0], size)
            multiples = first, -first * rng.integers(0, min(16, 2**self.bits // 2), size)
            factors[1] *= 2 / 128 if table else 2
        else:
            multiples = rng.integers(-128, 128, size), rng.integers(-128, 128, size)
            factors *= rng.uniform(1, 2, factors.shape) / 32
            factors[1] /= 2 * unit
        factors = rounded(factors, self.scales)
        scales, offsets = (m * f[:, block] for m, f in zip(multiples, factors, strict=True))
        if not block_groups:
            scales, offsets = rounded(scales, self.scales), rounded(offsets, self.scales)
        codes = rng.integers(0, 2**self.bits, self.shape, dtype=np.uint8)
        offsets = offsets if zero is None else -zero * scales
        entries = None if table is None else np.array(table)
        fields = codes, scales, offsets, self.bits, self.group or info.k, entries
        return _TwoLevel(*fields, tuple(factors), multiples)

    def stored(self, weight: _oracle.Weight, device: torch.device) -> StoredWeight:
        assert isinstance(weight, _TwoLevel)
        codes, *parts = super().stored(weight, device)
        if self.info.encoding.block_groups:
            dtype = "<f2" if self.scales == torch.float16 else "<f4"
            rows = (
                np.hstack([m.astype(np.int8).view(np.uint8), f.astype(dtype).view(np.uint8)])
                for m, f in zip(weight.multiples, weight.factors, strict=True)
            )
            parts = [to_torch(it, torch.uint8, device) for it in rows]
        has_offsets = self.info.encoding.zero is None
        return StoredWeight(codes, parts[0], parts[1] if has_offsets else parts[1][:, :0].clone())


@dataclass(frozen=True)
class EncodedLinearCase(_Encoded, LinearCase):
    encoding: str


@dataclass(frozen=True)
class EncodedEmbeddingCase(_Encoded, EmbeddingCase):
    encoding: str


@dataclass(frozen=True)
class EncodedDequantizeCase(_Encoded, DequantizeCase):
    encoding: str


def format2_cases(
    operations: Collection[str], additions: Collection[str], full: bool
) -> Iterator[Case]:
    """Those for a backend with these operations and `format_additions`."""
    for case in _all(full):
        is_offered = case.call(torch.device("cpu")).operation in operations
        if is_offered and case.info.encoding.additions <= {*additions}:
            yield case


def _all(full: bool) -> Iterator[_Encoded]:
    groups, shapes, rows = deck((16, 32, 48, 64, 128, None)), deck(SHAPES[4:]), deck(ROWS)
    dtypes, scales = deck(DTYPES), deck((torch.float16, torch.float32))
    kinds: tuple[Inputs, ...] = "lossless", "gaussian", "extreme", "outliers", "non-finite"
    inputs = deck(kinds)
    for _, encoding, bits in product(range(8 if full else 1), ENCODINGS, WIDTHS):
        for exact in (False, True):
            kind = next(inputs)
            shape = (32, 2048) if kind == "outliers" else next(shapes)
            weight = bits, next(groups), shape, next(dtypes), next(scales)
            yield EncodedLinearCase(*weight, next(rows), exact, True, kind, encoding)
        weight = bits, next(groups), next(shapes), next(dtypes), next(scales)
        if bits % 2:
            yield EncodedEmbeddingCase(*weight, 8, encoding)
        else:
            yield EncodedDequantizeCase(*weight, encoding)
