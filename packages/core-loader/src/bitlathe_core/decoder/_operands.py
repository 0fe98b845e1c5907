"""What operations work on: ranges of columns, and weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe_core.contract import Layout, Parts
from bitlathe_core.format import FLOAT_DTYPES, WeightInfo


class Columns(NamedTuple):
    start: int
    width: int

    @property
    def end(self) -> int:
        return self.start + self.width

    def split(self, *widths: int) -> list[Columns]:
        return [Columns(self.start + sum(widths[:i]), width) for i, width in enumerate(widths)]

    def is_apart_from(self, other: Columns) -> bool:
        return self.end <= other.start or other.end <= self.start


@dataclass(frozen=True, eq=False)
class Quantized:
    info: WeightInfo
    layout: Layout
    parts: Parts
    perm: Tensor | None = None
    """int32 [K]. Stored column j multiplies input `perm[j]`."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.info.n, self.info.k


Weight = Quantized | Tensor
"""[N, K]. Every tensor of a program is contiguous."""


def is_floats(tensor: Tensor | None, *shape: int) -> bool:
    """An optional tensor that is absent fits any shape."""
    return tensor is None or (
        tensor.dtype in FLOAT_DTYPES and tensor.shape == shape and tensor.numel() > 0
    )


def is_weight(weight: Weight, n: int, k: int) -> bool:
    if not isinstance(weight, Quantized):
        return is_floats(weight, n, k)
    perm = weight.perm
    return weight.shape == (n, k) and (
        perm is None
        or (
            (perm.dtype, perm.shape) == (torch.int32, (k,))
            and bool(((perm >= 0) & (perm < k)).all())
        )
    )
