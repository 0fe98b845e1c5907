"""ggml's block types that look their values up in a table. The functions are like blocks.py's.

Those under 4 bits index a lattice of several values at once, and each value gets its own code here.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import gguf
import torch
from torch import Tensor

from bitlathe._conversion.entry import Kind
from bitlathe._formats.gguf.blocks import Decoded, Levels, half, planes
from bitlathe._formats.small_floats import FP4, powers_of_two
from bitlathe_core.format import Encoding

_IQ4 = tuple(map(float, gguf.quants.IQ4_NL.kvalues))


def _iq4_nl(blocks: Tensor) -> Decoded:
    """scale 2, codes 16"""
    return Decoded(planes(blocks[:, 2:], 4, 16), half(blocks[:, :2]))


def _iq4_xs(blocks: Tensor) -> Decoded:
    """scale 2, top and low bits of 6-bit multiples of it 2 + 4, codes 128"""
    scale, top, low, codes = blocks.split([2, 2, 4, 128], 1)
    multiples = planes(top, 2, 1) << 4 | planes(low, 4, 1)
    return Decoded(planes(codes, 4, 16), Levels(multiples.char() - 32, half(scale)))


def _mxfp4(blocks: Tensor) -> Decoded:
    """exponent 1, codes 16"""
    return Decoded(planes(blocks[:, 1:], 4, 16), powers_of_two(blocks[:, :1]) / 2)


def _nvfp4(blocks: Tensor) -> Decoded:
    """E4M3 scales 4, codes 32"""
    scales = (blocks[:, :4] & 127).view(torch.float8_e4m3fn).float().nan_to_num(0)
    return Decoded(planes(blocks[:, 4:], 4, 8), scales / 2)


TABLES: dict[str, tuple[Kind, Callable[[Tensor], Decoded]]] = {
    "IQ4_NL": (Kind(4, 32, Encoding(_IQ4, 0)), _iq4_nl),
    "IQ4_XS": (Kind(4, 32, Encoding(_IQ4, 0, 8)), _iq4_xs),
    "MXFP4": (Kind(4, 32, FP4), _mxfp4),
    "NVFP4": (Kind(4, 16, FP4), _nvfp4),
}

_Factors = tuple[Levels, Levels | None]


def _odd(multiples: Tensor, blocks: Tensor) -> _Factors:
    """The block's scale, in its first 2 bytes, times an odd number for each group."""
    return Levels(2 * multiples + 1, half(blocks[:, :2])), None


def _iq1_s(blocks: Tensor) -> _Factors:
    """scale 2, indices 32, words of indices under a 3-bit multiple and the sign of a shift 16"""
    top = blocks[:, 35::2]
    scales, _ = _odd(top >> 4 & 7, blocks)
    return scales, Levels(scales.multiples * torch.where(top < 128, 1, -1), scales.factors / 8)


def _iq1_m(blocks: Tensor) -> _Factors:
    """indices and shifts 48, words of four 3-bit multiples under a quarter of the scale 8"""
    words = blocks[:, 48:].contiguous().view(torch.int16).int()
    bits = ((words >> 12 & 15) << torch.tensor([0, 4, 8, 12])).sum(1, keepdim=True)
    multiples = (words[..., None] >> torch.tensor([0, 3, 6, 9]) & 7).flatten(1)
    return Levels(2 * multiples + 1, bits.short().view(torch.float16).float()), None


def _on_lattice(
    name: str, table: tuple[float, ...], read: Callable[[Tensor], _Factors], blocks: Tensor
) -> Decoded:
    """The codes of what the gguf package decodes, since it has the lattices."""
    scales, offsets = read(blocks)
    values = gguf.dequantize(blocks.contiguous().numpy(), gguf.GGMLQuantizationType[name])
    groups = torch.from_numpy(values).view(*scales.multiples.shape, -1)
    if offsets is not None:
        groups = groups - torch.mul(*offsets)[..., None]
    levels, entries = (groups / torch.mul(*scales)[..., None]).nan_to_num_(0), torch.tensor(table)
    codes = torch.bucketize(levels, (entries[1:] + entries[:-1]) / 2, out_int32=True)
    return Decoded(codes.byte().flatten(1), scales, offsets)


def _lattice(
    name: str, group: int, table: tuple[float, ...], read: Callable[[Tensor], _Factors]
) -> tuple[Kind, Callable[[Tensor], Decoded]]:
    encoding = Encoding(table, None if name == "IQ1_S" else 0, 256 // group)
    return Kind(len(table).bit_length() - 1, group, encoding), partial(
        _on_lattice, name, table, read
    )


def _signed(unit: float, *sizes: int) -> tuple[float, ...]:
    return tuple(sorted(sign * size * unit for size in sizes for sign in (-1.0, 1.0)))


def _last(count: int) -> Callable[[Tensor], _Factors]:
    """For a type whose last bytes are 4-bit multiples."""
    return lambda blocks: _odd(planes(blocks[:, -count:], 4, 1), blocks)


# A table of six values is filled up with two that no code uses: 1/8 in IQ2, and 3/8 in IQ1_M.
_IQ2, _IQ3 = _signed(1 / 8, 1, 8, 25, 43), _signed(1 / 4, 4, 12, 20, 28, 36, 44, 52, 62)
LATTICES = {
    row[0]: _lattice(*row)
    for row in (
        ("IQ3_S", 32, _signed(1, *range(1, 16, 2)), _last(4)),
        ("IQ3_XXS", 32, _IQ3, lambda blocks: _odd(blocks[:, 69::4] >> 4, blocks)),
        ("IQ2_S", 16, _IQ2, _last(8)),
        ("IQ2_XS", 16, _IQ2, _last(8)),
        ("IQ2_XXS", 32, _IQ2, lambda blocks: _odd(blocks[:, 9::8] >> 4, blocks)),
        ("IQ1_S", 32, (-1.0, 0.0, 1.0, 2.0), _iq1_s),
        ("IQ1_M", 16, _signed(1 / 8, 1, 3, 7, 9), _iq1_m),
    )
}
