"""`torch._weight_int8pack_mm` on the linear kernel: signed 8-bit codes, a scale for each row."""

from __future__ import annotations

from functools import lru_cache

import torch

from bitlathe_core.contract import Kernel, LinearCall, Refusal
from bitlathe_core.format import FLOAT_DTYPES, WeightInfo
from bitlathe_core.overrides import Override
from bitlathe_cutedsl import _kernels


def int8_matmul(key: str) -> Override:
    return Override("aten::_weight_int8pack_mm", key, _run, when=_accepts)


def _accepts(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> bool:
    """Calls that are empty, strided or wrong are left to torch, and so are its errors."""
    return (
        (x.ndim, weight.ndim, scales.ndim) == (2, 2, 1)
        and weight.shape == (scales.shape[0], x.shape[1])
        and weight.dtype == torch.int8
        and x.dtype in FLOAT_DTYPES
        and scales.dtype in FLOAT_DTYPES
        and all(
            t.device == x.device and t.numel() and t.is_contiguous() for t in (x, weight, scales)
        )
        and isinstance(_kernel(x.device, x.dtype, scales.dtype, len(x), *weight.shape), Kernel)
    )


def _run(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    kernel = _kernel(x.device, x.dtype, scales.dtype, len(x), *weight.shape)
    assert isinstance(kernel, Kernel)
    return kernel.run(x, (weight, scales), None)


@lru_cache(maxsize=1024)
def _kernel(
    device: torch.device, dtype: torch.dtype, scale_dtype: torch.dtype, rows: int, n: int, k: int
) -> Kernel | Refusal:
    call = LinearCall(device, dtype, rows, WeightInfo(n, k, 8, None, scale_dtype), exact=True)
    return _kernels.linear(call, signed=True)
