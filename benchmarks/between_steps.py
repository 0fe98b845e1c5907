"""The time that `bitlathe serve` spends between two native calls, for one streaming client.

python benchmarks/between_steps.py MODEL

It starts the server through this script, which notes when each call of the CPU's decoder begins
and ends.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any

TOKENS = 400


def serve(report: Path) -> None:
    from bitlathe._cli import main
    from bitlathe_cpu._bindings import native

    calls: list[tuple[float, float]] = []
    decoder = native.Decoder

    class Timed:
        def __init__(self, *arguments: Any) -> None:
            self._run = decoder(*arguments).run

        def run(self, step: bytes) -> None:
            start = time.perf_counter()
            self._run(step)
            calls.append((start, time.perf_counter()))

    vars(native)["Decoder"] = Timed
    try:
        main()
    finally:
        last = calls[-TOKENS // 2 :]
        gaps = [later[0] - earlier[1] for earlier, later in pairwise(last)]
        inside = statistics.mean(end - start for start, end in last)
        report.write_text(
            f"a step: {inside * 1e3:.2f} ms in the call; outside it, a mean of "
            f"{statistics.mean(gaps) * 1e3:.2f} ms and a median of "
            f"{statistics.median(gaps) * 1e3:.2f} ms"
        )


def measure(arguments: list[str]) -> None:
    import serving

    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)  # of /v1/completions
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        command = [
            sys.executable,
            __file__,
            "--report",
            str(report),
            "serve",
            "--device=cpu",
            "--draft=none",
        ]
        with serving.started(command + arguments) as server:
            server.ask(serving.new_prompt(16), TOKENS)
        print(report.read_text())


if __name__ == "__main__":
    if sys.argv[1:2] == ["--report"]:
        del sys.argv[1]
        serve(Path(sys.argv.pop(1)))
    elif sys.argv[1:2] in ([], ["--help"]):
        print(__doc__)
    else:
        measure(sys.argv[1:])
