"""Fits the kernels to a weight and a GPU: which specialisation runs, and on how many threads."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from bitlathe_core.contract import LinearCall
from bitlathe_core.format import WeightInfo
from bitlathe_cuda._compiler import Variant
from bitlathe_cuda._layout import CHUNK, PANEL, Extent, Format
from bitlathe_cuda._signatures import TYPES

_RESERVED_SHARED_BYTES = 1024
"""What the system takes from a multiprocessor for each block."""
_ENOUGH_BLOCKS = 0.7
"""For each multiprocessor. So many can still draw all of the memory's bandwidth."""
_STEADY_WARPS = 8


class Fused(NamedTuple):
    """A launch of _device/fused.cuh."""

    variant: Variant
    blocks: int
    row_blocks: int
    warps: int
    warp_bytes: int

    @property
    def shared_bytes(self) -> int:
        return _table_bytes(self.variant) + self.warps * self.warp_bytes

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.blocks, 32 * self.warps, self.shared_bytes


def dequantize(info: WeightInfo, dtype: torch.dtype) -> Variant:
    return Variant("dequantize", *Format.of(info), TYPES[dtype])


def row_blocks(rows: int, block_rows: int, experts: int = 1) -> int:
    """With several experts, they suffice however the rows are shared among them."""
    return min(rows, -(-rows // block_rows) + experts - 1)


def fused(call: LinearCall, multiprocessors: int, shared_bytes: int, experts: int = 1) -> Fused:
    variant, blocks = _shaped(call, multiprocessors, experts)
    # Where blocks queue, two share a multiprocessor, and one loads while the other adds up.
    resident = 2 if blocks > multiprocessors else 1
    budget = _budget(variant, shared_bytes, resident)
    stage_bytes = _stage_bytes(call, variant)
    warps = min(variant.max_warps // resident, budget // max(2 * stage_bytes, _sum_bytes(variant)))
    return _launch(call, variant, experts, warps, min(4, budget // (warps * stage_bytes)))


@lru_cache(1024)
def steady(call: LinearCall, multiprocessors: int, shared_bytes: int, experts: int = 1) -> Fused:
    """A launch whose sums have one order for any number of rows, which its warps alone decide."""
    variant, _ = _shaped(call, multiprocessors, experts)

    def stages(resident: int) -> int:
        room = _budget(variant, shared_bytes, resident) // _STEADY_WARPS
        return room // _stage_bytes(call, variant) if _sum_bytes(variant) <= room else 0

    while stages(1) < 2:
        if variant.row_tiles >= variant.tiles:
            variant = variant._replace(row_tiles=variant.row_tiles // 2)
        else:
            variant = variant._replace(tiles=variant.tiles // 2)
    return _launch(call, variant, experts, _STEADY_WARPS, max(2, min(4, stages(2))))


def _shaped(call: LinearCall, multiprocessors: int, experts: int) -> tuple[Variant, int]:
    """The variant but for its stages, and its blocks."""
    pieces = 3 if call.exact and call.dtype == torch.float32 else 1
    share = -(-call.rows // experts)
    row_tiles = 1 if share <= 8 else 2 if share <= 16 or pieces > 1 else 4

    # Each block reads its rows of x in full, so it takes as many tiles as keep the GPU busy.
    for tiles in (4, 2, 1):
        blocks = row_blocks(call.rows, 8 * row_tiles, experts) * -(-call.weight.n // (16 * tiles))
        if blocks >= _ENOUGH_BLOCKS * multiprocessors:
            break

    # As many as leave a thread the registers that it needs: 128, 168 or 255.
    table = _table_pieces(call)
    max_warps = {1: 16, 2: 12}.get(row_tiles * pieces * max(table, 1), 8)
    layout = Format.of(call.weight)._replace(table=table)
    variant = Variant("linear", *layout, TYPES[call.dtype], pieces, tiles, row_tiles, 0, max_warps)
    return variant, blocks


def _table_pieces(call: LinearCall) -> int:
    """How many 16-bit numbers stand for each entry. Eight bits fit one of either kind."""
    if (table := call.weight.encoding.table) is None:
        return 0
    unit = Extent(call.weight).unit
    return 3 if call.exact and any(2 * entry / unit % 1 for entry in table) else 1


def _launch(call: LinearCall, variant: Variant, experts: int, warps: int, stages: int) -> Fused:
    across = row_blocks(call.rows, 8 * variant.row_tiles, experts)
    blocks = across * -(-call.weight.n // (16 * variant.tiles))
    warps = min(warps, -(-call.weight.k // CHUNK))
    warp_bytes = max(stages * _stage_bytes(call, variant), _sum_bytes(variant))
    return Fused(variant._replace(stages=stages), blocks, across, warps, warp_bytes)


def _budget(variant: Variant, shared_bytes: int, resident: int) -> int:
    """For the rings of each block."""
    whole = (shared_bytes + _RESERVED_SHARED_BYTES) // resident - _RESERVED_SHARED_BYTES
    return whole - _table_bytes(variant)


def _table_bytes(variant: Variant) -> int:
    return -(-(variant.table << (variant.bits + 1)) // 128) * 128


def _stage_bytes(call: LinearCall, variant: Variant) -> int:
    extent, spans = Extent(call.weight), CHUNK // math.gcd(variant.group, CHUNK)
    factor_bytes = spans * 16 * extent.sides * sum(dtype.itemsize for dtype, _ in extent.levels)
    x_bytes = 8 * variant.row_tiles * CHUNK * call.dtype.itemsize
    return variant.tiles * (128 * variant.bits + factor_bytes) + x_bytes


def _sum_bytes(variant: Variant) -> int:
    return 8 * variant.row_tiles * (16 * variant.tiles + 4) * 4


def slab_rows(info: WeightInfo, dtype: torch.dtype, limit: int) -> int:
    """The rows to dequantize at a time: whole panels, in even shares of at most `limit` bytes."""
    panels = -(-info.n // PANEL)
    most = max(1, limit // (PANEL * info.k * dtype.itemsize))
    slabs = -(-panels // most)
    return min(info.n, PANEL * -(-panels // slabs))
