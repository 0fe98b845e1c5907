"""What the cases for `decode` share. Each is a small program around one kind of operation."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlathe_core import decoder as ops
from bitlathe_core.contract import STORED, Kernel
from bitlathe_core.testing._case import (
    Array,
    Case,
    assert_within,
    rounded,
    snapshot,
    to_numpy,
    to_torch,
)
from bitlathe_core.testing._oracle import SIGMAS, with_output_rounding
from bitlathe_core.testing._weight_cases import DTYPES, DequantizeCase


class Trial(NamedTuple):
    program: ops.Program
    x: Array | None
    expected: Array
    error: float
    """The relative error that a row may have."""
    step: ops.Step | None = None
    """By default, the rows are one sequence with no cache."""
    logits: Array | None = None
    untouched: Sequence[Tensor] = ()
    """The parts of the cache that the step may not write."""
    written: Sequence[tuple[Tensor, Array]] = ()
    """Those that it must, each with its values."""


@dataclass(frozen=True)
class DecodeCase(Case):
    dtype: torch.dtype
    exact: bool

    @abstractmethod
    def trial(self, rng: np.random.Generator, device: torch.device) -> Trial: ...

    def call(self, device: torch.device) -> ops.DecodeCall:
        program = self.trial(self.generator(), device).program
        return ops.DecodeCall(device, self.dtype, self.exact, program)

    def check(self, kernel: Kernel, device: torch.device) -> None:
        trial = self.trial(self.generator(), device)
        rows = len(trial.expected)
        step = trial.step or ops.Step([ops.Sequence(rows, rows)], [0] * rows)
        x = None if trial.x is None else to_torch(trial.x, self.dtype, device, 65)
        before = snapshot([x, *trial.untouched])
        output, logits = kernel.run(x, step)
        assert snapshot([x, *trial.untouched]) == before, f"{kernel.name} changed its inputs"

        results = [(output, trial.expected, self.dtype)]
        results += [] if trial.logits is None else [(logits, trial.logits, torch.float32)]
        results += [(tensor, values, torch.float32) for tensor, values in trial.written]
        for tensor, expected, dtype in results:
            got, wanted = (
                (tensor.shape, tensor.dtype, tensor.device),
                (expected.shape, dtype, device),
            )
            assert got == wanted, f"{kernel.name} returned {got} in place of {wanted}"
            typical = np.sqrt((expected**2).mean(-1, keepdims=True))
            allowed = trial.error * (SIGMAS * typical + np.abs(expected))
            allowed = with_output_rounding(allowed, expected, dtype)
            assert_within(kernel, to_numpy(tensor), expected, allowed)

    def linear_error(self) -> float:
        """Of one product."""
        return 1e-5 if self.exact else 1e-2

    def floats(self, rng: np.random.Generator, *shape: int) -> Array:
        return rounded(rng.standard_normal(shape), self.dtype)

    def tensor(self, values: Array, device: torch.device) -> Tensor:
        return to_torch(values, self.dtype, device, 65)

    def weight(
        self, rng: np.random.Generator, device: torch.device, bits: int | None, n: int, k: int
    ) -> tuple[ops.Weight, Array]:
        """A weight and its values. Without bits it is dense, and odd widths have a perm."""
        if bits is None:
            values = rounded(rng.standard_normal((n, k)) / 8, self.dtype)
            return self.tensor(values, device), values
        case = DequantizeCase(bits, (64, 32, 16)[bits % 3], (n, k), self.dtype, DTYPES[bits % 3])
        weight = case.weight(rng)
        parts = case.pack(weight, Kernel("stored", torch.clone), device)
        order = rng.permutation(k) if bits % 2 else np.arange(k)
        perm = to_torch(order, torch.int32, device) if bits % 2 else None
        return ops.Quantized(case.info, STORED, parts, perm), weight.values()[:, order.argsort()]
