"""What speculation gains for one client, by kind of request, beside llama-server's.

python benchmarks/speculation.py MODEL DRAFT
python benchmarks/speculation.py MODEL DRAFT --gguf MODEL.gguf DRAFT.gguf

Each server answers the requests of speculation.json greedily, through the `openai` client. A speed
counts from an answer's first token to its last. All servers run at once, and take turns.
"""

from __future__ import annotations

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import serving
import torch

WORDS = "blue", "seven", "glass", "winter", "quiet", "river", "iron", "late"
"""One for each client of the batch."""
LLAMA_SETTINGS = {
    "n-grams": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8",
    "draft of 3": "--spec-type draft-simple --spec-draft-n-max 3 --spec-draft-model {}",
    "confident draft": "--spec-type draft-simple --spec-draft-n-max 8 --spec-draft-p-min 0.6 "
    "--spec-draft-model {}",
}


class Answer(NamedTuple):
    text: str
    tokens: int
    seconds: float


def ask(server: serving.Server, request: str, tokens: int, temperature: float = 0) -> Answer:
    text, first, count = "", None, 0
    for chunk in server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": request}],
        max_tokens=tokens,
        temperature=temperature,
        seed=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
        first = first or (time.perf_counter() if text else None)
        count = chunk.usage.completion_tokens if chunk.usage else count
    assert first
    return Answer(text, count - 1, time.perf_counter() - first)


def together(server: serving.Server, requests: list[str], tokens: int) -> Answer:
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = list(pool.map(partial(ask, server, tokens=tokens), requests))
    texts, counts, seconds = zip(*answers, strict=True)
    return Answer("".join(texts), sum(counts), max(seconds))


def report(title: str, rounds: list[dict[str, Answer]]) -> None:
    """A round has each server's answer to one request."""
    print(title)
    base = 0.0
    for name in rounds[0]:
        speed = sum(it[name].tokens for it in rounds) / sum(it[name].seconds for it in rounds)
        base = base or speed
        changed = sum(it[name].text != it["--draft none"].text for it in rounds)
        note = "" if name.startswith("llama") else f", {changed} of {len(rounds)} texts changed"
        print(f"  {name:32}{speed:7.1f} tokens/s {speed / base:5.2f}x{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--gguf", nargs=2, metavar=("MODEL", "DRAFT"), help="for llama-server")
    parser.add_argument("--requests", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    args = parser.parse_args()
    kinds: dict[str, list[str]] = json.loads(args.requests.read_text(encoding="utf-8"))

    serve = [*serving.BITLATHE, "serve", args.model, "--device=cpu"]
    ours = {
        "--draft none": ["--draft=none"],
        "default": [],
        "with the draft": ["--draft", args.draft],
    }
    commands = {name: serve + options for name, options in ours.items()}
    for name, settings in LLAMA_SETTINGS.items() if args.gguf else ():
        options = f"--threads {torch.get_num_threads()} --parallel 1 --ctx-size 2048 {settings}"
        words = [word.format(args.gguf[1]) for word in options.split()]
        commands[f"llama-server, {name}"] = ["llama-server", "--model", args.gguf[0], *words]

    with ExitStack() as stack:
        servers = {name: stack.enter_context(serving.started(it)) for name, it in commands.items()}
        for server in servers.values():
            ask(server, "Count from 1 to 20, and then do so again.", 32)

        def race(title: str, names: list[str], requests: list[str], temperature: float = 0) -> None:
            each = partial(ask, tokens=args.tokens, temperature=temperature)
            report(title, [{name: each(servers[name], it) for name in names} for it in requests])

        for kind, requests in kinds.items():
            race(kind, list(servers), requests)
        prose, plain = kinds["open prose"], list(ours)[:2]
        race("open prose at temperature 1", plain, prose, 1)
        batch = [f"{text} Use the word {word}." for text, word in zip(cycle(prose), WORDS)]
        answers = {name: together(servers[name], batch, args.tokens) for name in plain}
        report(f"open prose for {len(batch)} clients", [answers])


if __name__ == "__main__":
    main()
