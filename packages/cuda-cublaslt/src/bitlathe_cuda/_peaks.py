"""Measures how fast the current GPU can read memory and multiply, for `bitlathe bench`."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from bitlathe_cuda._cublaslt import Product
from bitlathe_cuda._runtime import Gpu

READ_BYTES = 1 << 30
PRODUCT_SIZE = 8192


def measure(gpu: Gpu, device: torch.device) -> dict[str, float]:
    data = torch.ones(READ_BYTES // 4, dtype=torch.float32, device=device)
    limits = {"bytes_per_second": READ_BYTES / _seconds(data.sum, device)}

    size = PRODUCT_SIZE
    if plan := gpu.plan(Product(size, size, size, torch.int8, torch.int8, torch.int32)):
        generator = torch.Generator(device)  # constant values draw less power, and run faster
        a = data.new_empty((size, size), dtype=torch.int8).random_(generator=generator)
        out = torch.empty_like(a, dtype=torch.int32)
        limits["multiply_adds_per_second"] = size**3 / _seconds(lambda: plan.run(a, a, out), device)
    return limits


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of a few rounds, each long enough to hide the wait."""
    wait, times = torch.get_device_module(device).synchronize, []
    for _ in range(4):
        wait()
        start = time.perf_counter()
        for _ in range(10):
            work()
        wait()
        times.append((time.perf_counter() - start) / 10)
    return min(times)
