"""What a call of torchao's 4-bit operator costs on the CPU, over the kernel that it runs on.

python benchmarks/torchao_operators.py
"""

from __future__ import annotations

import argparse
import statistics
import timeit
from functools import partial

import torch

import bitlathe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="N and K: a multiple of 64")
    size = parser.parse_args().size
    if size < 1 or size % 64:
        parser.error(f"--size must be a positive multiple of 64, got {size}")

    bitlathe.compat.register_torchao_ops()
    codes = torch.randint(16, (size, size), dtype=torch.uint8)
    scales, offsets = torch.rand(2, size, size // 64)
    packed = torch.ops.torchao._pack_weight_4bit(codes)
    weight = bitlathe.QuantizedWeight.from_codes(codes, scales, offsets, bits=4, group_size=64)
    floats = weight.dequantize()

    print("| rows | the operator | `linear(exact=True)` | torch's float32 |")
    print("| --- | --- | --- | --- |")
    for rows in (1, 8, 128):
        x = torch.randn(rows, size)
        calls = (
            partial(torch.ops.torchao._linear_fp_act_4bit_weight, x, packed, 64, scales, offsets),
            partial(bitlathe.linear, x, weight, exact=True),
            partial(torch.nn.functional.linear, x, floats),
        )
        times = [statistics.median(timeit.repeat(call, number=1, repeat=31)) for call in calls]
        print(f"| {rows} |", *(f"{seconds * 1e3:.1f} ms |" for seconds in times))


if __name__ == "__main__":
    main()
