"""The speed of `linear` on tables and two-level scales, beside affine weights of the same width.

python benchmarks/format2.py

Weights come from DRAM, and take turns.
"""

from __future__ import annotations

import argparse
import copy
from functools import partial

import torch

import bitlathe
from bitlathe._bench.entrant import Entrant, Problem
from bitlathe._bench.race import Runner, race
from bitlathe._conversion.entry import Kind
from bitlathe._formats.gguf.values import TYPES
from bitlathe_core.format import PLAIN, StoredWeight, join_levels

NAMES = ("Q4_0", "Q4_K", "Q6_K", "IQ4_NL", "IQ4_XS", "IQ2_XS")


def entrant(problem: Problem, kind: Kind) -> Entrant:
    info = kind.info((problem.n, problem.k))
    codes = torch.randint(256, (info.n, info.row_bytes), dtype=torch.uint8)
    scales = (torch.randn(info.n, info.blocks or info.groups) / 1000).half()
    if info.blocks:
        scales = join_levels(torch.randint(32, (info.n, info.groups), dtype=torch.int8), scales)
    stored = StoredWeight(codes, scales, scales[:, : info.stored_rows[2][1]].clone())
    weight = bitlathe.QuantizedWeight._pack(stored, info, None)
    copies = [copy.deepcopy(weight) for _ in range(problem.copies(weight.nbytes))]
    return Entrant(
        lambda x: [partial(bitlathe.linear, x, each) for each in copies],
        weight.dequantize(),
        weight.nbytes,
        tolerance=0.05,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--size", type=int, default=4096, help="of the square weight")
    parser.add_argument("--working-set", type=int, default=256, help="MB of copies of each weight")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each side of each race")
    args = parser.parse_args()
    problem = Problem(args.size, args.size, None, torch.device("cpu"), args.working_set * 10**6)
    for name in NAMES:
        kind = TYPES[name][0]
        pair = [entrant(problem, it) for it in (kind, kind._replace(encoding=PLAIN))]
        for rows in args.rows:
            runners = [Runner(it, torch.randn(rows, args.size), args.size) for it in pair]
            race(runners, args.seconds)
            ours, affine = (it.seconds for it in runners)
            per_byte = affine / ours * pair[0].weight_bytes / pair[1].weight_bytes
            print(
                f"{name}, {rows} rows: {ours * 1e6:,.0f} us, {affine / ours:.2f}x affine's speed, "
                f"{per_byte:.2f}x per byte"
            )


if __name__ == "__main__":
    main()
