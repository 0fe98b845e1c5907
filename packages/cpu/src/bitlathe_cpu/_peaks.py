"""Measures what this processor and its memory can do at best."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import torch

from bitlathe_core.format import StoredWeight, WeightInfo
from bitlathe_cpu._bindings import native
from bitlathe_cpu._layout import PANELS
from bitlathe_cpu._runtime import threads


def bytes_per_second() -> float:
    # Laid out as a weight, so that it gets the same kind of pages. Far larger than any cache.
    info = WeightInfo(1 << 15, 1 << 14, 8, None, torch.float16)
    scales = torch.zeros(info.n, 1, dtype=info.scale_dtype, device="cpu")
    codes = scales.new_empty(info.n, info.row_bytes, dtype=torch.uint8)
    (buffer,) = PANELS.pack(StoredWeight(codes, scales, scales), info)
    read = partial(native.read_lines, threads(), buffer.data_ptr(), buffer.nbytes)
    return buffer.nbytes / min(_best_seconds(partial(read, streams)) for streams in (1, 2, 4, 8))


def multiply_adds_per_second(isa: str) -> float:
    spin = partial(native.spin_dots, threads(), isa)
    return float(spin()) / _best_seconds(spin)


def _best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
