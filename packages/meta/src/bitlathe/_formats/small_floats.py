"""Weights of 4-bit and 8-bit floats.

FP4 is a table. FP8's would be too slow to look up, so it is rounded to 8 bits, and says how much.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bitlathe._conversion.entry import Entry, Expansion, Kind, Packed
from bitlathe._conversion.narrowing import narrow
from bitlathe._formats.tensors import FLOATS, Stored
from bitlathe._weight.rounding import round_weight
from bitlathe_core.format import Encoding, StoredWeight

FP8 = ("F8_E4M3", "F8_E5M2")
FP4 = Encoding(tuple(map(float, (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))), zero=0)
"""Twice the value of each E2M1 code."""
_GROUP = 64


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0, as in the MX formats."""
    return exponents.view(torch.float8_e8m0fnu).float()


def e8m0(scales: Tensor) -> Tensor | None:
    """The inverse of `powers_of_two` for float32, or None unless all are such."""
    mantissas, exponents = torch.frexp(scales)
    return (exponents + 126).byte() if ((mantissas == 0.5) & (exponents >= -126)).all() else None


def fp4(
    codes: Stored, scales: Stored, size: int, factor: Callable[[], Tensor] | None = None
) -> Entry:
    """MXFP4 in groups of 32 with E8M0 scales, or NVFP4 in groups of 16 with E4M3 ones.

    A row of `codes` has two inputs in each byte, the first in the low half. `factor`
    multiplies every value.
    """
    *rows, groups = scales.shape or (0,)
    if len(rows) not in (1, 2) or scales.nbytes != math.prod(scales.shape):
        raise scales.contradiction("a byte for each group, in two or three dimensions")
    if codes.shape[: len(rows)] != tuple(rows) or codes.nbytes * 2 != scales.nbytes * size:
        raise codes.contradiction(f"that of {rows} rows of {groups} groups of {size} in 4 bits")
    k = groups * size

    def read() -> Packed:
        stream = codes.read().view(torch.uint8).view(*rows, k // 2)
        stored = scales.read()
        steps = powers_of_two(stored) if size == 32 else stored.view(torch.float8_e4m3fn).float()
        steps *= 0.5 if factor is None else 0.5 * factor().float().view(())
        return Packed(StoredWeight(stream, *narrow(steps, steps[..., :0])))

    return Entry(codes.file, (*rows, k), read, Kind(4, size, FP4))


def fp8(codes: Stored, scales: Stored, block: tuple[int, int] | None = None) -> Entry:
    """With a scale for the tensor, for each row, or for each block of rows by columns."""
    if len(codes.shape) not in (2, 3):
        raise codes.contradiction("of two or three dimensions")
    *experts, n, k = codes.shape
    if scales.dtype not in (*FLOATS, "U8", "F8_E8M0"):
        raise scales.contradiction("floats, or exponents of two")
    grids = {(*experts, n): (1, k), (*experts, n, 1): (1, k)}
    if block is not None:
        grids[(*experts, -(-n // block[0]), -(-k // block[1]))] = block
    is_single = math.prod(scales.shape) == math.prod(experts)
    if not is_single and scales.shape not in grids:
        raise scales.contradiction(f"a single scale, or of a shape among {[*map(list, grids)]}")
    rows, columns = (n, k) if is_single else grids[scales.shape]

    def values() -> Tensor:
        stored = scales.read()
        factors = stored.float() if scales.dtype in FLOATS else powers_of_two(stored)
        factors = factors.view(*experts, -(-n // rows), -(-k // columns))
        by_row = factors[..., torch.arange(n) // rows, :]
        return codes.read().float().mul_(by_row[..., torch.arange(k) // columns])

    return rounded(codes.file, codes.name, codes.shape, values, Expansion("FP8", codes.nbytes))


def rounded(
    file: Path, name: str, shape: tuple[int, ...], values: Callable[[], Tensor], cost: Expansion
) -> Entry:
    """Any floats, at 8 bits."""

    def read() -> Packed:
        floats = values()
        weight = round_weight(name, floats, 8, _GROUP)
        error = weight.dequantize().sub_(floats).norm() / floats.norm()
        return Packed(weight._stored(), error=float(error.nan_to_num()))

    return Entry(file, shape, read, Kind(8, _GROUP), expansion=cost)
