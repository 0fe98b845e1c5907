"""ggml's block types of evenly spaced values, as codes, scales and offsets.

Each function takes uint8 [blocks, bytes]. Its docstring lists a block's fields with their sizes in
bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe._conversion.entry import Kind
from bitlathe_core.format import Encoding


class Levels(NamedTuple):
    multiples: Tensor
    """A small integer for each group."""
    factors: Tensor
    """One for each block."""


class Decoded(NamedTuple):
    codes: Tensor
    """A byte each."""
    scales: Tensor | Levels
    offsets: Tensor | Levels | None = None


def half(field: Tensor) -> Tensor:
    return field.contiguous().view(torch.float16).float()


def planes(field: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold `run` values in their lowest bits, the next `run` above, and so on."""
    runs = field.unflatten(1, (-1, run)).contiguous()
    planes = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(planes, 2).flatten(1)


def _q4_0(blocks: Tensor) -> Decoded:
    """scale 2, codes 16"""
    return Decoded(planes(blocks[:, 2:], 4, 16), half(blocks[:, :2]))


def _q4_1(blocks: Tensor) -> Decoded:
    """scale 2, offset 2, codes 16"""
    return Decoded(planes(blocks[:, 4:], 4, 16), half(blocks[:, :2]), half(blocks[:, 2:4]))


def _five_bits(field: Tensor) -> Tensor:
    """top bits 4, low bits 16"""
    return planes(field[:, :4], 1, 1) << 4 | planes(field[:, 4:], 4, 16)


def _q5_0(blocks: Tensor) -> Decoded:
    """scale 2, codes 20"""
    return Decoded(_five_bits(blocks[:, 2:]), half(blocks[:, :2]))


def _q5_1(blocks: Tensor) -> Decoded:
    """scale 2, offset 2, codes 20"""
    return Decoded(_five_bits(blocks[:, 4:]), half(blocks[:, :2]), half(blocks[:, 2:4]))


def _q8_0(blocks: Tensor) -> Decoded:
    """scale 2, signed codes 32"""
    return Decoded(blocks[:, 2:] ^ 128, half(blocks[:, :2]))


def _q2_k(blocks: Tensor) -> Decoded:
    """4-bit multiples of the scale and the minimum 16, codes 64, scale 2, minimum 2"""
    multiples, codes, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    offsets = Levels(multiples >> 4, -half(minimum))
    return Decoded(planes(codes, 2, 32), Levels(multiples & 15, half(scale)), offsets)


def _q3_k(blocks: Tensor) -> Decoded:
    """top bits 32, low bits 64, low and top bits of 6-bit multiples of the scale 8 + 4, scale 2"""
    top, low, multiples_low, multiples_top, scale = blocks.split([32, 64, 8, 4, 2], 1)
    multiples = planes(multiples_top, 2, 4) << 4 | planes(multiples_low, 4, 8)
    codes = planes(top, 1, 32) << 2 | planes(low, 2, 32)
    return Decoded(codes, Levels(multiples.char() - 32, half(scale)))


def _k_factors(field: Tensor) -> tuple[Levels, Levels]:
    """scale 2, minimum 2, and eight 6-bit multiples of each 4 + 4 + 4

    The first four multiples lie whole in a byte. The last four have their top bits above those,
    and their low bits in the last 4 bytes.
    """
    scale, minimum, first, second, lows = field.split([2, 2, 4, 4, 4], 1)
    of_scale = torch.cat([first & 63, first >> 6 << 4 | lows & 15], 1)
    of_minimum = torch.cat([second & 63, second >> 6 << 4 | lows >> 4], 1)
    return Levels(of_scale, half(scale)), Levels(of_minimum, -half(minimum))


def _q4_k(blocks: Tensor) -> Decoded:
    """factors 16, codes 128"""
    return Decoded(planes(blocks[:, 16:], 4, 32), *_k_factors(blocks[:, :16]))


def _q5_k(blocks: Tensor) -> Decoded:
    """factors 16, top bits 32, low bits 128"""
    factors, top, low = blocks.split([16, 32, 128], 1)
    return Decoded(planes(top, 1, 32) << 4 | planes(low, 4, 32), *_k_factors(factors))


def _q6_k(blocks: Tensor) -> Decoded:
    """low bits 128, top bits 64, signed multiples of the scale 16, scale 2"""
    low, top, multiples, scale = blocks.split([128, 64, 16, 2], 1)
    codes = planes(top, 2, 32) << 4 | planes(low, 4, 64)
    return Decoded(codes, Levels(multiples.view(torch.int8), half(scale)))


def _q1_0(blocks: Tensor) -> Decoded:
    """magnitude 2, signs 16"""
    magnitude = half(blocks[:, :2])
    return Decoded(planes(blocks[:, 2:], 1, 1), 2 * magnitude, -magnitude)


def _q2_0(blocks: Tensor) -> Decoded:
    """scale 2, codes 16"""
    return Decoded(planes(blocks[:, 2:], 2, 1), half(blocks[:, :2]))


def _tq1_0(blocks: Tensor) -> Decoded:
    """five ternary digits in a byte 32 + 16, four in a byte 4, scale 2

    A byte is a fraction of 256, whose digits come out at the top as it is multiplied by 3.
    """
    *fields, scale = blocks.split([32, 16, 4, 2], 1)
    digits = [
        ((field * 3**power).short() * 3 >> 8).byte()
        for field, count in zip(fields, (5, 5, 4), strict=True)
        for power in range(count)
    ]
    return Decoded(torch.cat(digits, 1), half(scale))


def _tq2_0(blocks: Tensor) -> Decoded:
    """codes 64, scale 2"""
    return Decoded(planes(blocks[:, :64], 2, 32), half(blocks[:, 64:]))


EVEN: dict[str, tuple[Kind, Callable[[Tensor], Decoded]]] = {
    "Q4_0": (Kind(4, 32, Encoding(zero=8)), _q4_0),
    "Q4_1": (Kind(4, 32), _q4_1),
    "Q5_0": (Kind(5, 32, Encoding(zero=16)), _q5_0),
    "Q5_1": (Kind(5, 32), _q5_1),
    "Q8_0": (Kind(8, 32, Encoding(zero=128)), _q8_0),
    "Q1_0": (Kind(1, 128), _q1_0),
    "Q2_0": (Kind(2, 64, Encoding(zero=1)), _q2_0),
    "TQ1_0": (Kind(2, 256, Encoding(zero=1)), _tq1_0),
    "TQ2_0": (Kind(2, 256, Encoding(zero=1)), _tq2_0),
    "Q2_K": (Kind(2, 16, Encoding(block_groups=16)), _q2_k),
    "Q3_K": (Kind(3, 16, Encoding(zero=4, block_groups=16)), _q3_k),
    "Q4_K": (Kind(4, 32, Encoding(block_groups=8)), _q4_k),
    "Q5_K": (Kind(5, 32, Encoding(block_groups=8)), _q5_k),
    "Q6_K": (Kind(6, 16, Encoding(zero=32, block_groups=16)), _q6_k),
}
