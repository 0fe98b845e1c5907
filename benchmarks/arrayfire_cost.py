"""What the arrayfire backend adds to ArrayFire's own `af_matmul`, and what it holds on the device.

    AF_PATH=/opt/arrayfire python benchmarks/arrayfire_cost.py [--library opencl]

ArrayFire has no low-bit kernel to race, so `linear` is timed beside its float32 product.
"""

from __future__ import annotations

import argparse
import ctypes
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

import bitlathe
from bitlathe_arrayfire import BackendType, get_backend, set_backend


def call(function: str, *arguments: Any) -> None:
    if code := getattr(get_backend().clib, function)(*arguments):
        raise RuntimeError(f"{function} failed with ArrayFire error {code}")


@contextmanager
def made_by(function: str, *arguments: Any) -> Iterator[ctypes.c_void_p]:
    array = ctypes.c_void_p()
    call(function, ctypes.byref(array), *arguments)
    yield array
    call("af_release_array", array)


def uploaded(matrix: torch.Tensor) -> Any:
    dims = (ctypes.c_longlong * 2)(*reversed(matrix.shape))
    return made_by("af_create_array", ctypes.c_void_p(matrix.data_ptr()), 2, dims, 0)


def bare_product(a: ctypes.c_void_p, b: ctypes.c_void_p) -> None:
    with made_by("af_matmul", b, a, 0, 0):
        call("af_sync", -1)


def product_with_copies(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = torch.empty(len(a), b.shape[1])
    with uploaded(a) as left, uploaded(b) as right, made_by("af_matmul", right, left, 0, 0) as it:
        call("af_get_data_ptr", ctypes.c_void_p(out.data_ptr()), it)
    return out


def race(calls: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Takes turns, so that drift meets all alike, and compares the first with each of the rest."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, function in calls.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    medians = {name: sorted(samples[1:])[rounds // 2] for name, samples in times.items()}
    ours = next(iter(medians.values()))
    for name, seconds in medians.items():
        print(f"  {name:34} {seconds * 1e3:9.2f} ms   bitlathe takes {ours / seconds:.2f}x")


def held_bytes() -> int:
    """All that ArrayFire has taken from the device. It keeps what is released: a peak."""
    values = [ctypes.c_size_t() for _ in range(4)]
    call("af_device_mem_info", *map(ctypes.byref, values))
    return values[0].value


def matmul(size: int, rounds: int) -> None:
    a, b = torch.randn(2, size, size)
    torch.testing.assert_close(bitlathe.matmul(a, b), product_with_copies(a, b))
    print(f"matmul, {size} cubed")
    with uploaded(a) as left, uploaded(b) as right:
        calls = {
            "bitlathe.matmul": lambda: bitlathe.matmul(a, b),
            "af_matmul with the same copies": lambda: product_with_copies(a, b),
            "af_matmul with no copies": lambda: bare_product(left, right),
        }
        race(calls, rounds)


def linear(size: int, rows: int, rounds: int) -> None:
    x, weight = torch.randn(rows, size), bitlathe.quantize_weight(torch.randn(size, size))
    kernel = bitlathe.explain(bitlathe.linear, x, weight).kernel
    print(f"linear, 4 bits, {size} x {size}, {rows} rows, on {kernel}")
    call("af_device_gc")
    before = held_bytes()
    bitlathe.linear(x, weight)
    packed = weight.codes.nbytes + weight.scales.nbytes + weight.offsets.nbytes
    extra = held_bytes() - before - packed
    print(f"  device memory: {packed / 2**20:.1f} MiB of weight and {extra / 2**20:.1f} MiB more")
    with uploaded(x) as left, uploaded(weight.dequantize().T.contiguous()) as right:
        calls = {
            "bitlathe.linear": lambda: bitlathe.linear(x, weight),
            "af_matmul in float32, no copies": lambda: bare_product(left, right),
        }
        race(calls, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=[kind.name for kind in BackendType])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=["matmul", "linear"])
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    if options.library:
        set_backend(BackendType[options.library])
    print(get_backend())
    with bitlathe.use("arrayfire"):
        if options.only != "linear":
            matmul(2048, options.rounds)
        if options.only != "matmul":
            for rows in (1, 128):
                linear(4096, rows, options.rounds)


if __name__ == "__main__":
    main()
