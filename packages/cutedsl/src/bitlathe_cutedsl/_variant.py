"""What is fixed when the kernel is compiled. The sizes of x, the weight and its groups are not."""

from __future__ import annotations

from dataclasses import dataclass

from bitlathe_core.contract import LinearCall
from bitlathe_core.tensors import dtype_name

WARP = 32
MAX_WARPS = 4
OUTPUTS = 4
"""How many outputs a block computes. They share each load and conversion of x."""
ROW_TILES = (1, 2, 4)
SPANS = (32, 16, 1)
WIDEST_LOAD = 16
"""In bytes. Unless the span is 1, x and the codes must be aligned to it."""


@dataclass(frozen=True)
class Variant:
    bits: int
    span: int
    """How many consecutive codes a thread takes at once. It divides K and the group's length."""
    rows: int
    """How many rows of x a block takes."""
    dtype: str
    """Of x, the bias and the result, as torch names it."""
    scale_dtype: str
    signed: bool = False
    """Whether the codes are in two's complement, and have no offsets."""

    @classmethod
    def of(cls, call: LinearCall, signed: bool = False) -> Variant:
        info = call.weight
        span = next(span for span in SPANS if info.k % span == 0 and info.group_length % span == 0)
        rows = next((rows for rows in ROW_TILES if call.rows <= rows), ROW_TILES[-1])
        dtypes = dtype_name(call.dtype), dtype_name(info.scale_dtype)
        return cls(info.bits, span, rows, *dtypes, signed)

    def __str__(self) -> str:
        kind = "int" if self.signed else "uint"
        return (
            f"linear_{kind}{self.bits}_span{self.span}_rows{self.rows}"
            f"_{self.dtype}_scales_{self.scale_dtype}"
        )
