"""The cases for `quantize`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from bitlathe_core.contract import Kernel, QuantizeCall
from bitlathe_core.format import WeightInfo
from bitlathe_core.testing import _oracle
from bitlathe_core.testing._case import Array, Case, deck, rounded, snapshot, to_numpy, to_torch
from bitlathe_core.testing._weight_cases import GROUPS, SHAPES, WIDTHS

SCALE_DTYPES = (torch.float16, torch.float32)


@dataclass(frozen=True)
class QuantizeCase(Case):
    bits: int
    group: int | None
    shape: tuple[int, int]
    scales: torch.dtype

    def call(self, device: torch.device) -> QuantizeCall:
        return QuantizeCall(device, WeightInfo(*self.shape, self.bits, self.group, self.scales))

    def check(self, kernel: Kernel, device: torch.device) -> None:
        rng, (n, k), top = self.generator(), self.shape, 2**self.bits - 1
        values = rounded(rng.standard_normal(self.shape) * 0.1, torch.float32)
        values[5::16], values[6::16] = 0, 0.25
        starts = np.arange(0, k, self.group or k)
        low, high = (extreme.reduceat(values, starts, 1) for extreme in (np.minimum, np.maximum))
        given = rounded((high - low) / top, self.scales), rounded(low, self.scales)

        importance = rng.uniform(1, 2, k)
        inputs = tuple(to_torch(array, torch.float32, device, 65) for array in (values, importance))
        scales, offsets = (to_torch(array, self.scales, device) for array in given)
        before = snapshot(inputs)
        codes = kernel.run(*inputs, scales, offsets)
        assert snapshot(inputs) == before, f"{kernel.name} changed its inputs"
        form = list(codes.shape), codes.dtype, codes.device, codes.is_contiguous()
        assert form == ([n, -(-k * self.bits // 8)], torch.uint8, device, True), form

        stream = np.unpackbits(codes.cpu().numpy(), axis=1, bitorder="little")
        assert not stream[:, k * self.bits :].any(), f"{kernel.name} set padding bits"
        found = stream[:, : k * self.bits].reshape(n, k, -1) @ 2 ** np.arange(self.bits)
        grid = to_numpy(scales), to_numpy(offsets)
        misses = np.abs(_oracle.Weight(found, *grid, self.bits, self.group or k).values() - values)
        noise = 8 * _oracle.FLOAT32_ROUNDOFF * np.abs(values).max()
        least = self._least_misses(values, *grid)
        assert (misses <= least + noise).all(), f"{kernel.name} passed over a nearer code"

        errors = np.add.reduceat(least**2, starts, 1)
        plain = np.add.reduceat(self._least_misses(values, *given) ** 2, starts, 1)
        worse = np.sqrt(errors) > np.sqrt(plain) + noise * k**0.5
        assert not worse.any(), f"{kernel.name} made groups worse: {np.argwhere(worse).tolist()}"
        if n >= 16 and k >= 64:
            assert errors.sum() < plain.sum(), f"{kernel.name} improved on nothing"

    def _least_misses(self, values: Array, scales: Array, offsets: Array) -> Array:
        group = np.arange(values.shape[1]) // (self.group or values.shape[1])
        scale, offset = scales[:, group], offsets[:, group]
        codes = np.rint((values - offset) / np.where(scale == 0, np.inf, scale))
        misses: Array = np.abs(codes.clip(0, 2**self.bits - 1) * scale + offset - values)
        return misses


def quantize_cases(full: bool) -> Iterator[Case]:
    if full:
        return (QuantizeCase(*fields) for fields in product(WIDTHS, GROUPS, SHAPES, SCALE_DTYPES))
    groups, shapes = deck(GROUPS), deck(SHAPES)
    pairs = product(WIDTHS, SCALE_DTYPES)
    dealt = (QuantizeCase(bits, next(groups), next(shapes), scales) for bits, scales in pairs)
    return iter([*dealt, QuantizeCase(3, None, (17, 4099), torch.float16)])
