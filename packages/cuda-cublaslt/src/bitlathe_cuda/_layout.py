"""The layout that the kernels read. _device/layout.cuh describes it."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from bitlathe_core.contract import Layout, Parts
from bitlathe_core.format import StoredWeight, WeightInfo, pack_codes, unpack_codes
from bitlathe_core.tensors import aligned, check_memory
from bitlathe_cuda._cublaslt import ALIGNMENT

PANEL = 64
CHUNK = 64
SLAB_CODES = 1 << 25
"""How many codes are unpacked at a time, which bounds the memory that laying out needs."""

# A matrix of codes is [panel, tile, down, row, chunk, step, quarter, pair, half].
_CODE_ORDER = (0, 4, 1, 3, 6, 8, 5, 7, 2)
# The scales and offsets are [which, panel, tile, down, row, group].
_FACTOR_ORDER = (1, 5, 2, 4, 0, 3)


class Extent:
    """The sizes of a weight in this layout: one tensor of bytes, the codes and then the factors."""

    def __init__(self, info: WeightInfo) -> None:
        self.info = info
        self.panels, self.chunks = -(-info.n // PANEL), -(-info.k // CHUNK)
        self._panel_codes = self.chunks * PANEL * CHUNK * info.bits // 8
        self._panel_factors = info.groups * PANEL * 2 * info.scale_dtype.itemsize
        self.code_bytes = self.panels * self._panel_codes
        self.bytes = self.code_bytes + self.panels * self._panel_factors
        self._shape = info.k, info.groups

    def checked(self, parts: Parts, device: torch.device) -> Tensor:
        """The weight's bytes, once it is sure that a kernel can read them all."""
        (data,) = parts
        check_memory("cuda", data, self.bytes, device)
        return aligned(data, ALIGNMENT)

    def argument(self, data: Tensor, start: int, stop: int) -> tuple[int, ...]:
        """The kernels' struct Weight for some rows. `start` is the first of a panel."""
        codes, panel = data.data_ptr(), start // PANEL
        factors = codes + self.code_bytes + panel * self._panel_factors
        return codes + panel * self._panel_codes, factors, stop - start, *self._shape

    def slabs(self, data: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Runs of whole panels: their rows, and views of their codes and factors."""
        codes = data[: self.code_bytes].view(torch.int16).view(self.panels, -1, self.info.bits, 2)
        factors = data[self.code_bytes :].view(self.info.scale_dtype)
        factors = factors.view(self.panels, self.info.groups, 4, 8, 2, 2)
        step = max(1, SLAB_CODES // (self.chunks * PANEL * CHUNK))
        for start in range(0, self.panels, step):
            panels = slice(start, start + step)
            yield slice(PANEL * start, PANEL * panels.stop), codes[panels], factors[panels]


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
        for rows, words, factors in extent.slabs(data):
            codes = _pad(unpack_codes(weight.codes[rows], bits, info.k), extent.chunks * CHUNK)
            codes = codes.reshape(-1, 4, 2, 8, extent.chunks, 4, 4, 2, 2).permute(_CODE_ORDER)
            streams = pack_codes(codes.reshape(-1, 16), bits).view(torch.int16)
            words.copy_(streams.view(len(words), -1, 2, bits).mT)

            both = _pad(torch.stack([weight.scales[rows], weight.offsets[rows]]), info.groups)
            factors.copy_(both.view(2, -1, 4, 2, 8, info.groups).permute(_FACTOR_ORDER))
        return (data,)

    def unpack(self, parts: Parts, info: WeightInfo) -> StoredWeight:
        extent, bits = Extent(info), info.bits
        data = extent.checked(parts, parts[0].device)
        scales = data.new_empty(info.n, info.groups, dtype=info.scale_dtype)
        codes = data.new_empty(info.n, info.row_bytes, dtype=torch.uint8)
        weight = StoredWeight(codes, scales, torch.empty_like(scales))
        for rows, words, factors in extent.slabs(data):
            count = len(weight.codes[rows])
            streams = words.mT.contiguous().view(-1).view(torch.uint8).view(-1, 2 * bits)
            codes = unpack_codes(streams, bits, 16).reshape(-1, extent.chunks, 4, 8, 4, 2, 4, 2, 2)
            codes = codes.permute(_inverse(_CODE_ORDER)).reshape(-1, extent.chunks * CHUNK)
            weight.codes[rows] = pack_codes(codes[:count, : info.k], bits)

            both = factors.permute(_inverse(_FACTOR_ORDER)).reshape(2, -1, info.groups)
            weight.scales[rows], weight.offsets[rows] = both[:, :count]
        return weight


FRAGMENTS: Layout = _Fragments()
