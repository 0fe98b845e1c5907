"""Packing a weight into ggml's blocks, in the smallest type that holds its values.

The fields of each block are listed by its reader, in `_formats/gguf/blocks.py` and `tables.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe._conversion.entry import Kind
from bitlathe._conversion.outgoing import (
    Outgoing,
    divides,
    exactly,
    regrouped,
    zero_points,
)
from bitlathe._formats.gguf.values import TYPES
from bitlathe._formats.small_floats import FP4, e8m0
from bitlathe_core.format import (
    StoredWeight,
    WeightInfo,
    group_factors,
    split_levels,
    unpack_codes,
)


class Fields(NamedTuple):
    """Of each block: uint8 codes, and the bytes of its factors."""

    codes: Tensor
    scale: Tensor
    offset: Tensor | None = None
    multiples: Sequence[Tensor] = ()
    """With two levels: of the scale and of the minimum, as they are stored."""


def _planes(values: Tensor, bits: int, run: int) -> Tensor:
    """The lowest `bits` of `run` values go in `run` bytes, the next `run` above, and so on."""
    runs = (values & 2**bits - 1).unflatten(1, (-1, 8 // bits, run)).unbind(2)
    planes = (plane << bits * index for index, plane in enumerate(runs))
    return torch.flatten(functools.reduce(torch.bitwise_or, planes), 1)


def _nibbles(f: Fields) -> list[Tensor | None]:
    return [f.scale, f.offset, _planes(f.codes, 4, 16)]


def _five_bits(f: Fields) -> list[Tensor | None]:
    return [f.scale, f.offset, _planes(f.codes >> 4, 1, 1), _planes(f.codes, 4, 16)]


def _q8_0(f: Fields) -> list[Tensor | None]:
    return [f.scale, f.codes ^ 128]


def _q2_k(f: Fields) -> list[Tensor | None]:
    return [f.multiples[0] | f.multiples[1] << 4, _planes(f.codes, 2, 32), f.scale, f.offset]


def _q3_k(f: Fields) -> list[Tensor | None]:
    codes, multiples = f.codes, f.multiples[0] + 32
    top, low = _planes(codes >> 2, 1, 32), _planes(codes, 2, 32)
    return [top, low, _planes(multiples, 4, 8), _planes(multiples >> 4, 2, 4), f.scale]


def _k_factors(f: Fields) -> list[Tensor | None]:
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in f.multiples]
    return [f.scale, f.offset, *firsts, f.multiples[0][:, 4:] & 15 | f.multiples[1][:, 4:] << 4]


def _q4_k(f: Fields) -> list[Tensor | None]:
    return [*_k_factors(f), _planes(f.codes, 4, 32)]


def _q5_k(f: Fields) -> list[Tensor | None]:
    return [*_k_factors(f), _planes(f.codes >> 4, 1, 32), _planes(f.codes, 4, 32)]


def _q6_k(f: Fields) -> list[Tensor | None]:
    return [_planes(f.codes, 4, 64), _planes(f.codes >> 4, 2, 32), f.multiples[0], f.scale]


def _iq4_xs(f: Fields) -> list[Tensor | None]:
    multiples = f.multiples[0] + 32
    top, low = _planes(multiples >> 4, 2, 1), _planes(multiples, 4, 1)
    return [f.scale, top, low, _planes(f.codes, 4, 16)]


_PACKERS: dict[str, Callable[[Fields], list[Tensor | None]]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    **dict.fromkeys(("MXFP4", "IQ4_NL", "Q4_0", "Q4_1"), _nibbles),
    **dict.fromkeys(("Q5_0", "Q5_1"), _five_bits),
    "Q8_0": _q8_0,
}
"""In the order in which the types are tried."""
_MULTIPLES = {
    "Q2_K": range(16),
    **dict.fromkeys(("Q3_K", "IQ4_XS"), range(-32, 32)),
    **dict.fromkeys(("Q4_K", "Q5_K"), range(64)),
    "Q6_K": range(-128, 128),
}


def type_of(weight: Outgoing) -> str:
    for name in _PACKERS:
        if all(_fields(matrix, name) is not None for matrix in weight.matrices()):
            return name
    weight.refuse(
        "gguf",
        "has no type that holds its values",
        "quantize the float model with format='gguf', and a gguf_type such as 'Q4_K_M'",
    )


def packed(matrix: Outgoing, name: str) -> Tensor:
    """uint8 [blocks, bytes]"""
    fields = _fields(matrix, name)
    assert fields is not None
    return torch.cat([field for field in _PACKERS[name](fields) if field is not None], 1)


def _fields(matrix: Outgoing, name: str) -> Fields | None:
    """None if the type does not hold the matrix."""
    kind, info = TYPES[name][0], matrix.info
    assert info
    assert kind.group_size
    size = kind.group_size * (kind.encoding.block_groups or 1)
    if name in _MULTIPLES:
        is_alike = (info.bits, info.group_length, info.encoding) == kind and info.k % size == 0
    else:
        is_alike = info.bits <= kind.bits and info.encoding.table == kind.encoding.table
        is_alike = is_alike and divides(size, info)
    if not is_alike:
        return None
    stored, order = matrix.stored()
    if name in _MULTIPLES:
        fields = _two_levels(stored, info, _MULTIPLES[name])
    else:
        fields = _one_level(stored, info, kind)
    return fields if fields is None or order is None else _reordered(fields, order, size)


def _half(factors: Tensor) -> Tensor | None:
    halves = exactly(factors, torch.float16)
    return None if halves is None else halves.reshape(-1, 1).contiguous().view(torch.uint8)


def _two_levels(stored: StoredWeight, info: WeightInfo, allowed: range) -> Fields | None:
    multiples, factors = [], []
    for sign, joined in [(1, stored.scales), (-1, stored.offsets)]:  # a minimum is subtracted
        if not joined.numel():
            continue
        integers, floats = split_levels(joined, info)
        is_in_range = all(int(end) in allowed for end in integers.aminmax())
        if not is_in_range or (half := _half(sign * floats)) is None:
            return None
        multiples.append(integers.reshape(len(half), -1).view(torch.uint8))
        factors.append(half)
    codes = unpack_codes(stored.codes, info.bits, info.k).reshape(-1, 256)
    return Fields(codes, factors[0], factors[1] if factors[1:] else None, multiples)


def _one_level(stored: StoredWeight, info: WeightInfo, kind: Kind) -> Fields | None:
    scales, offsets = (
        regrouped(each, info, 32).view(-1, 1) for each in group_factors(stored, info)
    )
    table, zero, _ = kind.encoding
    scale = e8m0(2 * scales.float()) if table == FP4.table else _half(scales)
    # A type without offsets holds those that are whole multiples of the scale, by moving the codes.
    other = _half(offsets) if zero is None else zero_points(scales, offsets)
    if scale is None or other is None or (table and offsets.any()):
        return None
    codes = unpack_codes(stored.codes, info.bits, info.k).reshape(-1, 32)
    if zero is None:
        return Fields(codes, scale, other)
    if (shifts := (zero - other).nan_to_num(0)).any():
        lowest, highest = codes.aminmax(dim=1, keepdim=True)
        if (lowest + shifts).min() < 0 or (highest + shifts).max() >= 2**kind.bits:
            return None
        codes = (codes + shifts.short()).byte()
    return Fields(codes, scale)


def _reordered(fields: Fields, order: Tensor, size: int) -> Fields | None:
    """Inputs can change places only as whole blocks."""
    runs = order.view(-1, size)
    blocks = runs[:, 0] // size
    if not torch.equal(runs, blocks[:, None] * size + torch.arange(size)):
        return None
    index = torch.arange(len(fields.codes)).view(-1, len(blocks))[:, blocks].flatten()
    offset = None if fields.offset is None else fields.offset[index]
    multiples = [each[index] for each in fields.multiples]
    return Fields(fields.codes[index], fields.scale[index], offset, multiples)
