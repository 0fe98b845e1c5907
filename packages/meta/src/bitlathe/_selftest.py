"""The few small calls that a backend must get right before it is trusted.

The values are extreme, to catch sums that saturate or overflow, and follow from their positions,
so no random state is used. Activations are -m, 0 or m, which rounding to integers keeps.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from typing import TypeVar

import torch

from bitlathe_core.contract import (
    Backend,
    Call,
    DequantizeCall,
    EmbeddingCall,
    Kernel,
    LinearCall,
    Parts,
)
from bitlathe_core.errors import BitlatheError
from bitlathe_core.format import FLOAT_DTYPES, StoredWeight, WeightInfo, pack_codes

N, K = 64, 256
MANY_ROWS = 40

AnyCall = TypeVar("AnyCall", bound=Call)


class WrongResult(BitlatheError):
    """A kernel failed the self-test."""


def self_test(backend: Backend, device: torch.device) -> None:
    """Raises if a kernel fails. Calls that the backend refuses are left out."""
    for bits in range(1, 9):
        _test_width(backend, device, bits)


def _test_width(backend: Backend, device: torch.device, bits: int) -> None:
    weights = _Weights(device)

    def variants() -> Iterator[tuple[torch.dtype, WeightInfo]]:
        scale_dtypes = (torch.float16, torch.bfloat16, torch.float32)
        for group, scales, dtype in product((64, 32, 128, None), scale_dtypes, FLOAT_DTYPES):
            yield dtype, WeightInfo(N, K, bits, group, scales)

    shapes = [(1, False), (MANY_ROWS, False)] + [(1, True), (MANY_ROWS, True)] * (bits in (4, 8))
    for rows, exact in shapes:
        linears = (LinearCall(device, dtype, rows, info, exact) for dtype, info in variants())
        for linear, kernel in _first_accepted(backend, linears):
            parts, w = weights.get(linear.weight, kernel)
            x, bias = (_pattern(rows, K, 3) - 1) * 0.375, _pattern(1, N, 64)[0] - 32
            x[0] = 0.375
            got = kernel.run(x.to(device, linear.dtype), parts, bias.to(device, linear.dtype))
            _compare(linear, kernel, got, x @ w.T + bias, linear.dtype)

    embeddings = (EmbeddingCall(device, *variant) for variant in variants())
    for embedding, kernel in _first_accepted(backend, embeddings):
        parts, w = weights.get(embedding.weight, kernel)
        indices = torch.tensor([N - 1, 0, 17, 17], device="cpu")
        got = kernel.run(indices.to(device), parts)
        _compare(embedding, kernel, got, w[indices], embedding.dtype)

    dequantizes = (DequantizeCall(device, *variant) for variant in variants())
    for dequantize, kernel in _first_accepted(backend, dequantizes):
        parts, w = weights.get(dequantize.weight, kernel)
        _compare(dequantize, kernel, kernel.run(parts), w, dequantize.dtype)


def _first_accepted(backend: Backend, calls: Iterable[AnyCall]) -> list[tuple[AnyCall, Kernel]]:
    """The first of these calls, all of one operation, that the backend takes. None or one."""
    for call in calls:
        if call.operation not in backend.operations:
            break
        if isinstance(kernel := backend.select(call), Kernel):
            return [(call, kernel)]
    return []


class _Weights:
    """Test weights, each packed once per layout."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._made: dict[tuple[WeightInfo, str], tuple[Parts, torch.Tensor]] = {}

    def get(self, info: WeightInfo, kernel: Kernel) -> tuple[Parts, torch.Tensor]:
        """The weight in the kernel's layout, and its values."""
        key = info, kernel.layout.name
        if key not in self._made:
            top = 2**info.bits - 1
            codes = _pattern(info.n, info.k, 257).clamp_max(255).div(2 ** (8 - info.bits)).floor()
            codes[0], codes[1] = top, 0
            scales = (_pattern(info.n, info.groups, 7) - 2) * 2.0 ** (2 - info.bits)
            scales[0] = 2.0 ** (4 - info.bits)
            offsets = -scales * 2 ** (info.bits - 1)
            grouped = codes.view(info.n, info.groups, -1)
            values = (grouped * scales[..., None] + offsets[..., None]).flatten(1)
            stored = StoredWeight(
                pack_codes(codes.to(torch.uint8), info.bits).to(self._device),
                scales.to(self._device, info.scale_dtype),
                offsets.to(self._device, info.scale_dtype),
            )
            self._made[key] = kernel.layout.pack(stored, info), values
        return self._made[key]


def _pattern(rows: int, columns: int, modulus: int) -> torch.Tensor:
    """Scattered whole numbers below the modulus, in float64."""
    index = torch.arange(rows * columns, device="cpu").view(rows, columns)
    return (index * (index + 12_345) % 65_521 % modulus).double()


def _compare(
    call: Call, kernel: Kernel, got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype
) -> None:
    if got.shape != expected.shape or got.dtype != dtype:
        raise WrongResult(
            f"kernel {kernel.name} returned {got.dtype} {list(got.shape)} in place of {dtype} "
            f"{list(expected.shape)} for {call}"
        )
    exact = getattr(call, "exact", True) and dtype == torch.float32
    allowed = (1e-4 if exact else 2e-2) * (expected.abs() + expected.abs().mean())
    values = got.cpu().double()
    wrong = ~((values - expected).abs() <= allowed)
    if wrong.any():
        raise WrongResult(
            f"kernel {kernel.name} returned {values[wrong][0]:.6g} in place of "
            f"{expected[wrong][0]:.6g} at {wrong.nonzero()[0].tolist()} for {call}"
        )
