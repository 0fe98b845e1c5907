"""A program's weights and small tensors, as the kernels' arguments name them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe_core import decoder as ops
from bitlathe_core.format import WeightInfo
from bitlathe_core.tensors import address, check_memory
from bitlathe_cuda._layout import FRAGMENTS, Extent, Format
from bitlathe_cuda._signatures import TYPES

_extent = lru_cache(256)(Extent)


class Placed(NamedTuple):
    """A weight in the kernels' layout."""

    kind: WeightInfo
    data: Tensor
    perm: int
    """Its address, or 0."""

    @property
    def format(self) -> Format:
        return Format.of(self.kind) if self.kind.bits else Format(0, TYPES[self.kind.scale_dtype])

    def argument(self, n: int | None = None) -> tuple[float, ...]:
        """The kernels' struct Weight, for all its rows or the first `n`."""
        if self.kind.bits:
            return _extent(self.kind).argument(self.data.data_ptr(), 0, n)
        return self.data.data_ptr(), 0, 0, 0, n or self.kind.n, self.kind.k, 0, 0


def kind_of(weight: ops.Weight) -> WeightInfo:
    """One of floats has no bits."""
    if isinstance(weight, ops.Quantized):
        return weight.info
    return WeightInfo(weight.shape[0], weight.shape[1], 0, None, weight.dtype)


class Weights:
    """It keeps what it had to copy, for all the graphs of one program."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._placed: dict[int, Placed] = {}
        self._experts: dict[int, Tensor] = {}

    def address(self, tensor: Tensor | None) -> int:
        if tensor is not None:
            check_memory("cuda", tensor, tensor.nbytes, self._device)
        return address(tensor)

    def vector(self, tensor: Tensor | None) -> tuple[int, int]:
        """The kernels' struct Vector."""
        return (0, 0) if tensor is None else (self.address(tensor), TYPES[tensor.dtype])

    def place(self, weight: ops.Weight) -> Placed:
        if id(weight) not in self._placed:
            self._placed[id(weight)] = self._lay_out(weight)
        return self._placed[id(weight)]

    def experts(self, weights: Sequence[ops.Weight]) -> int:
        """The address of an array of the kernels' struct Expert."""
        if id(weights) not in self._experts:
            entries = [(it.data.data_ptr(), it.perm) for it in map(self.place, weights)]
            table = torch.tensor(entries, dtype=torch.int64, device=self._device)
            self._experts[id(weights)] = table
        return self._experts[id(weights)].data_ptr()

    def _lay_out(self, weight: ops.Weight) -> Placed:
        if isinstance(weight, Tensor):
            self.address(weight)
            return Placed(kind_of(weight), weight, 0)
        info, parts = weight.info, weight.parts
        if weight.layout.name != FRAGMENTS.name:
            parts = FRAGMENTS.pack(weight.layout.unpack(parts, info), info)
        return Placed(info, _extent(info).checked(parts, self._device), self.address(weight.perm))
