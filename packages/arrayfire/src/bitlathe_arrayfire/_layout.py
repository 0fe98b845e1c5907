"""The layout that both kernels read.

Codes are split into planes of 4, 2 or 1 bits, low bits first. A plane's word holds that part of
eight neighbouring codes of one row, the first lowest, so no code straddles a word and unpacking is
a shift and a mask. Rows come last, so neighbouring threads read neighbouring words.

    each plane   uint32, uint16 or uint8   [words, rows]
    factors      the scales' dtype         [groups, 2, rows]: scales, then offsets

K is padded to whole words and N to a multiple of 4 rows, with zeros.
"""

from __future__ import annotations

import torch
from torch.nn.functional import pad

from bitlathe_core.contract import Layout, Parts
from bitlathe_core.format import StoredWeight, WeightInfo, pack_codes, unpack_codes

CODES_PER_WORD = 8
ROW_MULTIPLE = 4

PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1), 8: (4, 4)}
"""The widths of the planes, for each width of code."""

# torch cannot shift the wider unsigned types, so parts hold the same bits as signed ones.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_CODES_AT_ONCE = 2**22


def padded_rows(info: WeightInfo) -> int:
    return info.n + -info.n % ROW_MULTIPLE


def words(info: WeightInfo) -> int:
    return -(-info.k // CODES_PER_WORD)


def words_per_group(info: WeightInfo) -> int:
    return -(-info.group_length // CODES_PER_WORD)


def part_forms(info: WeightInfo) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    rows = padded_rows(info)
    planes = [(_WORDS[width], (words(info), rows)) for width in PLANES[info.bits]]
    return [*planes, (info.scale_dtype, (info.groups, 2, rows))]


def _row_ranges(info: WeightInfo) -> list[slice]:
    step = max(1, _CODES_AT_ONCE // info.k)
    return [slice(start, min(start + step, info.n)) for start in range(0, info.n, step)]


class _Planes(Layout):
    name = "arrayfire-planes"

    def pack(self, weight: StoredWeight, info: WeightInfo) -> Parts:
        # An inference tensor has no version counter, without which it could not stay on a device.
        with torch.inference_mode(False):
            parts = [torch.zeros(s, dtype=dtype, device="cpu") for dtype, s in part_forms(info)]
        *planes, factors = parts
        factors[:, 0, : info.n], factors[:, 1, : info.n] = weight.scales.T, weight.offsets.T
        for rows in _row_ranges(info):
            codes = unpack_codes(weight.codes[rows], info.bits, info.k)
            codes = pad(codes, (0, -info.k % CODES_PER_WORD))
            for plane, width in zip(planes, PLANES[info.bits], strict=True):
                # A word is the stored format of eight codes of the plane's width.
                stream = pack_codes(codes & (2**width - 1), width).flatten()
                plane[:, rows] = stream.view(plane.dtype).view(len(codes), -1).T
                codes = codes >> width
        return tuple(parts)

    def unpack(self, parts: Parts, info: WeightInfo) -> StoredWeight:
        *planes, factors = parts
        stored = factors.new_empty(info.n, info.row_bytes, dtype=torch.uint8)
        for rows in _row_ranges(info):
            codes = stored.new_zeros(rows.stop - rows.start, info.k)
            for plane, width in reversed(list(zip(planes, PLANES[info.bits], strict=True))):
                stream = plane[:, rows].T.clone(memory_format=torch.contiguous_format).view(-1)
                stream = stream.view(torch.uint8).view(len(codes), -1)
                codes = codes << width | unpack_codes(stream, width, info.k)
            stored[rows] = pack_codes(codes, info.bits)
        scales, offsets = (factors[:, side, : info.n].T.contiguous() for side in (0, 1))
        return StoredWeight(stored, scales, offsets)


LAYOUT: Layout = _Planes()
