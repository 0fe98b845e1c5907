"""What a step of several rows costs, in steps of one. A draft is checked in such a step.

python benchmarks/rows.py MODEL

MODEL is a quantized folder or a GGUF file. Every row gives logits.
"""

from __future__ import annotations

import argparse
import random
import statistics
import time
from typing import Any

import bitlathe
from bitlathe._engine.models import Models
from bitlathe._engine.runner import Span

ROWS = 1, 2, 3, 4, 6, 8, 12, 16
PAST = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model: Any = bitlathe.load(parser.parse_args().model)
    runner = Models(model, "none", None, None, cache_bits=16).runner
    state = runner.new_state(PAST)

    def seconds(rows: int, drafted: int) -> float:
        state.reserve(rows, drafted)
        span = Span(state, random.choices(range(300, 30000), k=rows), rows, drafted)
        start = time.perf_counter()
        runner.run([span])
        taken = time.perf_counter() - start
        state.truncate(state.length - drafted)
        return taken

    seconds(PAST, 0)
    rounds = [[seconds(rows, rows - 1) for rows in ROWS] for _ in range(15)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print(f"one row takes {medians[0] * 1e3:.1f} ms")
    print(", ".join(f"{n}: {it / medians[0]:.2f}" for n, it in zip(ROWS, medians, strict=True)))


if __name__ == "__main__":
    main()
