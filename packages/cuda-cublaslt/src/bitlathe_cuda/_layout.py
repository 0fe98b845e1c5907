"""The layout that the kernels read. _device/layout.cuh describes it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe_core.contract import Layout, Parts
from bitlathe_core.format import (
    StoredWeight,
    WeightInfo,
    join_levels,
    pack_codes,
    split_levels,
    unpack_codes,
)
from bitlathe_core.tensors import aligned, check_memory
from bitlathe_cuda._cublaslt import ALIGNMENT
from bitlathe_cuda._signatures import TYPES

PANEL = 64
CHUNK = 64
SLAB_CODES = 1 << 25
"""How many codes are unpacked at a time, which bounds the memory that laying out needs."""

# A matrix of codes is [panel, tile, down, row, chunk, step, quarter, pair, half].
_CODE_ORDER = (0, 4, 1, 3, 6, 8, 5, 7, 2)
# The scales and offsets are [which, panel, tile, down, row, group].
_FACTOR_ORDER = (1, 5, 2, 4, 0, 3)


class Format(NamedTuple):
    """The kernels' struct Format. With no bits, it describes a row-major matrix of floats."""

    bits: int
    scale_type: int
    group: int = 0
    zero: int = 0
    block_groups: int = 0
    table: int = 0

    @classmethod
    def of(cls, info: WeightInfo) -> Format:
        table, zero, block_groups = info.encoding
        # Any multiple of a chunk describes a single group, so one build serves every K.
        group = CHUNK if info.groups == 1 else info.group_length
        zero = -1 if zero is None else zero
        return cls(info.bits, TYPES[info.scale_dtype], group, zero, block_groups, int(bool(table)))


class Extent:
    """The sizes of a weight in this layout: one tensor of the codes, the factors and the table."""

    def __init__(self, info: WeightInfo) -> None:
        self.info, (table, zero, block_groups) = info, info.encoding
        self.panels, self.chunks = -(-info.n // PANEL), -(-info.k // CHUNK)
        self.sides = 2 if zero is None else 1
        self.levels = [(info.scale_dtype, info.blocks or info.groups)]
        """The dtype of each level's factors, and how many a row has."""
        if block_groups:
            self.levels.insert(0, (torch.int8, info.groups))
        self._panel_bytes = [self.chunks * PANEL * CHUNK * info.bits // 8]
        self._panel_bytes += [PANEL * self.sides * n * it.itemsize for it, n in self.levels]
        self._starts = [0, *accumulate(self.panels * size for size in self._panel_bytes)]
        self.table_start = self._starts[-1]
        self.bytes = self.table_start + 4 * len(table or ())
        self.unit = 2.0 ** max(math.frexp(max(map(abs, table or [0])))[1] - 7, -126)
        self._whole = self._place(0, info.n)

    def checked(self, parts: Parts, device: torch.device) -> Tensor:
        """The weight's bytes, once it is sure that a kernel can read them all."""
        (data,) = parts
        check_memory("cuda", data, self.bytes, device)
        return aligned(data, ALIGNMENT)

    def argument(self, address: int, start: int = 0, stop: int | None = None) -> tuple[float, ...]:
        """The kernels' struct Weight for some rows. `start` is the first of a panel."""
        skipped, rest = self._whole if stop is None else self._place(start, stop)
        return address + skipped, *rest

    def _place(self, start: int, stop: int) -> tuple[int, tuple[float, ...]]:
        sizes = zip(self._starts, self._panel_bytes, strict=False)
        codes, *factors = (first + start // PANEL * size for first, size in sizes)
        others = (it - codes for it in (factors[0], factors[-1], self.table_start))
        return codes, (*others, stop - start, self.info.k, self.info.groups, self.unit)

    def slabs(self, data: Tensor) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
        """Runs of whole panels: their rows, and views of their codes and each level's factors."""
        codes, *parts = (data[start:end] for start, end in pairwise(self._starts))
        codes = codes.view(torch.int16).view(self.panels, -1, self.info.bits, 2)
        levels = [
            part.view(dtype).view(self.panels, count, 4, 8, self.sides, 2)
            for part, (dtype, count) in zip(parts, self.levels, strict=True)
        ]
        step = max(1, SLAB_CODES // (self.chunks * PANEL * CHUNK))
        for start in range(0, self.panels, step):
            panels = slice(start, start + step)
            rows = slice(PANEL * start, PANEL * panels.stop)
            yield rows, codes[panels], [level[panels] for level in levels]


def _pad(matrix: Tensor, columns: int) -> Tensor:
    rows, present = matrix.shape[-2:]
    return torch.nn.functional.pad(matrix, (0, columns - present, 0, -rows % PANEL))


def _inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


class _Fragments(Layout):
    name = "cuda-fragments"

    def pack(self, weight: StoredWeight, info: WeightInfo) -> Parts:
        extent, bits = Extent(info), info.bits
        data = weight.codes.new_empty(extent.bytes)
        if (table := info.encoding.table) is not None:
            entries = torch.tensor(table, dtype=torch.float32, device="cpu")
            data[extent.table_start :].copy_(entries.view(torch.uint8))
        for rows, words, levels in extent.slabs(data):
            codes = _pad(unpack_codes(weight.codes[rows], bits, info.k), extent.chunks * CHUNK)
            codes = codes.reshape(-1, 4, 2, 8, extent.chunks, 4, 4, 2, 2).permute(_CODE_ORDER)
            streams = pack_codes(codes.reshape(-1, 16), bits).view(torch.int16)
            words.copy_(streams.view(len(words), -1, 2, bits).mT)

            sides = torch.stack([side[rows] for side in weight[1:][: extent.sides]])
            stored = split_levels(sides, info) if info.blocks else [sides]
            for level, values in zip(levels, stored, strict=True):
                count = values.shape[-1]
                padded = _pad(values, count).view(extent.sides, -1, 4, 2, 8, count)
                level.copy_(padded.permute(_FACTOR_ORDER))
        return (data,)

    def unpack(self, parts: Parts, info: WeightInfo) -> StoredWeight:
        extent, bits = Extent(info), info.bits
        data = extent.checked(parts, parts[0].device)
        weight = StoredWeight(*(data.new_empty(info.n, n, dtype=it) for it, n in info.stored_rows))
        for rows, words, levels in extent.slabs(data):
            count = len(weight.codes[rows])
            streams = words.mT.contiguous().view(-1).view(torch.uint8).view(-1, 2 * bits)
            codes = unpack_codes(streams, bits, 16).reshape(-1, extent.chunks, 4, 8, 4, 2, 4, 2, 2)
            codes = codes.permute(_inverse(_CODE_ORDER)).reshape(-1, extent.chunks * CHUNK)
            weight.codes[rows] = pack_codes(codes[:count, : info.k], bits)

            stored = [it.permute(_inverse(_FACTOR_ORDER)).flatten(1, 4)[:, :count] for it in levels]
            sides = join_levels(*stored) if info.blocks else stored[0]
            for side, values in zip(weight[1:], sides, strict=False):
                side[rows] = values
        return weight


FRAGMENTS: Layout = _Fragments()
