"""Today's families against llama.cpp, on the same GGUF file and with no speculation.

python benchmarks/families.py
python benchmarks/families.py --models qwen3.5 --mix Q4_K_M --races generate

The files have real models' shapes and random weights. `llama-server` and `llama-quantize` must be
on the PATH. In the library's races llama.cpp runs with and without flash attention, and the faster
counts.
"""

from __future__ import annotations

import argparse
import statistics
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import serving
import torch
from generators import LlamaCpp, Transformers
from random_gguf import SHAPES, random_gguf

import bitlathe

LAYERS = {"qwen3.5-moe": 8, "gpt-oss": 6}
"""Of the models that two programs could not hold whole."""
SHORT, PROMPT, DEEP, SHARED, CLIENTS = 16, 1000, 4000, 1200, 8
RACES = "generate", "deep", "serve"


def line(title: str, ours: float, theirs: float, unit: str) -> str:
    lead = ours / theirs if unit == "tokens/s" else theirs / ours
    return f"{title:34}{ours:9.2f}{theirs:11.2f} {unit:9}{lead:5.2f}x"


def race_library(path: Path, races: list[str], steps: int, rounds: int) -> Iterator[str]:
    ours = Transformers(bitlathe.load(path))
    yield str(bitlathe.explain(ours.model))
    tokens = torch.randint(300, 30000, (1, DEEP), generator=torch.Generator().manual_seed(0))
    with ExitStack() as stack:
        peers = [
            stack.enter_context(closing(LlamaCpp(path, 1, DEEP + 2 * steps, it)))
            for it in (False, True)
        ]
        entrants: list[Transformers | LlamaCpp] = [ours, *peers]
        logits = torch.cat([it.logits(tokens[:, :SHORT]) for it in entrants])
        yield f"the logits correlate by {float(torch.corrcoef(logits)[0, 1:].min()):.3f}"

        def seconds(length: int, steps: int, rounds: int) -> tuple[float, float]:
            runs = [[it.run(tokens[:, :length], steps) for it in entrants] for _ in range(rounds)]
            mine, *others = (
                statistics.median(it.step if steps else it.prompt for it in own)
                for own in zip(*runs, strict=True)
            )
            return mine * (1e3 if steps else 1), min(others) * (1e3 if steps else 1)

        if "generate" in races:
            yield line("a token", *seconds(SHORT, steps, rounds), "ms")
            yield line(f"a prompt of {PROMPT:,}", *seconds(PROMPT, 0, 1), "s")
        if "deep" in races:
            yield line(f"a token after {DEEP:,}", *seconds(DEEP, 2 * steps, 1), "ms")


def race_servers(path: Path, steps: int, rounds: int) -> Iterator[str]:
    options = f"--threads {torch.get_num_threads()} --parallel {CLIENTS}".split()
    ours = [*serving.BITLATHE, "serve", str(path), "--device=cpu", "--draft=none"]
    theirs = ["llama-server", "--model", str(path), "--ctx-size", str(CLIENTS * 256)]
    with serving.started(ours + options) as mine, serving.started(theirs + options) as peer:
        for server in (mine, peer):
            serving.tokens_per_second(server, 2, 2)
        runs = [
            [serving.tokens_per_second(it, CLIENTS, steps) for it in (mine, peer)]
            for _ in range(rounds)
        ]
        speeds = [statistics.median(own) for own in zip(*runs, strict=True)]
        yield line(f"{CLIENTS} clients, in total", speeds[0], speeds[1], "tokens/s")
        shared = serving.new_prompt(SHARED)
        first, second = (
            serving.first_token_ms(mine, shared + serving.new_prompt(SHORT)) for _ in range(2)
        )
        yield f"a second question waits {second:,.0f} ms, {second / first:.0%} of the first's wait"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--mix", default="Q4_0")
    parser.add_argument("--layers", type=int, help="fewer make a quick trial")
    parser.add_argument("--steps", type=int, default=32, help="tokens in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(1 if args.layers is None else args.layers, args.steps, args.rounds) < 1:
        parser.error("every number must be at least 1")
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)  # of /v1/completions
    print(f"{torch.get_num_threads()} threads{'bitlathe':>36}{'llama.cpp':>11}")
    for name in args.models:
        shape = SHAPES[name]
        layers = args.layers or LAYERS.get(name, shape.layers)
        path = random_gguf(name, layers, args.mix)
        size = path.stat().st_size / 1e9
        print(f"{shape.title}, {layers} of {shape.layers} layers, {args.mix}, {size:.1f} GB")
        races = [race_library(path, args.races, args.steps, args.rounds)] * (
            args.races != ["serve"]
        )
        races += [race_servers(path, args.steps, args.rounds)] * ("serve" in args.races)
        for race in races:
            for text in race:
                print(f"  {text}", flush=True)


if __name__ == "__main__":
    main()
