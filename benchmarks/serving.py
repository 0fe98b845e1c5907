"""`bitlathe serve` against llama.cpp's `llama-server`, through the `openai` client.

python benchmarks/serving.py                    # Llama-3.2-1B's shape, at 4 bits and as Q4_0
python benchmarks/serving.py MODEL Q4_0.gguf    # another model, as a folder and as llama.cpp's file
python benchmarks/serving.py MODEL --memory     # our resident size over 2,000 requests; Linux

Both servers run at once on loopback, and take turns. Prompts are random tokens, and every answer
has the same length, so the weights may be random too. `llama-server` and `llama-quantize` must be
on the PATH. The 1B is kept in BITLATHE_CACHE or ~/.cache/bitlathe.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import openai
import torch
from random_llama import cache_folder, llama_1b, random_model, write_float_gguf

BITLATHE = [sys.executable, "-m", "bitlathe"]
SHORT_PROMPT, LONG_PROMPT, NEXT_TURN = 16, 256, 16


class Reply(NamedTuple):
    start: float
    first_token: float
    end: float


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self.process, self.port, url = process, port, f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
        self.model = self.client.models.list().data[0].id

    def ask(self, prompt: list[int], tokens: int) -> Reply:
        start, first, count = time.perf_counter(), None, None
        for chunk in self.client.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        ):
            first = first or time.perf_counter()
            count = chunk.usage.completion_tokens if chunk.usage else count
        if first is None or count != tokens:
            raise RuntimeError(f"{self.model} gave {count} tokens of {tokens}")
        return Reply(start, first, time.perf_counter())

    def resident_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) * 1024 / 1e6


@contextmanager
def started(command: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [*command, "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while not is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} ended:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.2)
            yield Server(process, port)
        finally:
            process.terminate()


def is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health") as response:
        return bool(json.load(response)["status"] == "ok")
    return False


def default_models() -> tuple[Path, Path]:
    """Each program quantizes its own copy."""
    folder = cache_folder() / "random-llama-1b-served"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            floats, made = Path(scratch, "f16.gguf"), Path(scratch, "made")
            write_float_gguf(random_model(llama_1b(16)), floats)
            run = partial(subprocess.run, check=True, capture_output=True)
            run([*BITLATHE, "quantize", floats, made / "ours", "--bits=4", "--calibration=none"])
            run(["llama-quantize", floats, made / "q4_0.gguf", "Q4_0"])
            made.rename(folder)
    return folder / "ours", folder / "q4_0.gguf"


def new_prompt(length: int) -> list[int]:
    return [random.randrange(300, 30000) for _ in range(length)]


def tokens_per_second(server: Server, clients: int, tokens: int) -> float:
    """From the first request to the last token, so it includes the prompts."""
    with ThreadPoolExecutor(clients) as pool:
        prompts = [new_prompt(SHORT_PROMPT) for _ in range(clients)]
        replies = list(pool.map(partial(server.ask, tokens=tokens), prompts))
    return clients * tokens / (max(r.end for r in replies) - min(r.start for r in replies))


def first_token_ms(server: Server, prompt: list[int]) -> float:
    reply = server.ask(prompt, 1)
    return (reply.first_token - reply.start) * 1e3


def one_round(clients: int, tokens: int) -> dict[str, Callable[[Server], float]]:
    first = new_prompt(LONG_PROMPT)
    return {
        "1 client, tokens/s": partial(tokens_per_second, clients=1, tokens=tokens),
        f"{clients} clients, tokens/s": partial(tokens_per_second, clients=clients, tokens=tokens),
        f"first token after {LONG_PROMPT}, ms": partial(first_token_ms, prompt=first),
        f"after {NEXT_TURN} more, ms": partial(
            first_token_ms, prompt=first + new_prompt(NEXT_TURN)
        ),
    }


def race(ours: Server, theirs: Server, clients: int, tokens: int, rounds: int) -> None:
    for server in (ours, theirs):
        tokens_per_second(server, 2, 4)
    figures: dict[str, list[tuple[float, float]]] = {}
    for _ in range(rounds):
        for label, measure in one_round(clients, tokens).items():
            figures.setdefault(label, []).append((measure(ours), measure(theirs)))
    print(f"{'':28}{'bitlathe':>10}{'llama-server':>14}  lead, and its range")
    for label, pairs in figures.items():
        mine, peer = map(statistics.median, zip(*pairs, strict=True))
        leads = sorted(b / a if label.endswith("ms") else a / b for a, b in pairs)
        print(
            f"{label:28}{mine:10.1f}{peer:14.1f}  "
            f"{statistics.median(leads):.2f}x ({leads[0]:.2f} to {leads[-1]:.2f})"
        )


def memory(server: Server, clients: int, requests: int) -> None:
    shared = new_prompt(2 * SHORT_PROMPT)

    def ask(index: int) -> None:
        prompt = shared[: index % 2 * len(shared)] + new_prompt(random.randint(1, SHORT_PROMPT))
        server.ask(prompt, random.randint(1, 8))

    tenth = -(-requests // 10)
    with ThreadPoolExecutor(clients) as pool:
        for done in range(tenth, requests + tenth, tenth):
            list(pool.map(ask, range(tenth)))
            print(f"{done:6,} requests: {server.resident_megabytes():,.1f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", nargs="?", help="for bitlathe serve; floats are quantized to 4 bits"
    )
    parser.add_argument("gguf", nargs="?", help="the same model, for llama-server")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", type=int, nargs="?", const=2000, metavar="REQUESTS")
    args = parser.parse_args()
    if args.model and (args.gguf is None) == (args.memory is None):
        parser.error("after the model, give either a GGUF file or --memory")
    if min(args.clients, args.tokens, args.rounds, 1 if args.memory is None else args.memory) < 1:
        parser.error("every number must be at least 1")
    if not args.memory and not shutil.which("llama-server"):
        parser.error("llama-server is not on the PATH")
    model, file = (args.model, args.gguf) if args.model else map(str, default_models())

    # The client discourages /v1/completions, the only route that takes tokens.
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)
    with ExitStack() as stack:
        serve = [*BITLATHE, "serve", model, "--device=cpu", "--draft=none"]
        ours = stack.enter_context(started([*serve, f"--parallel={args.clients}"]))
        if args.memory:
            memory(ours, args.clients, args.memory)
            return
        threads = torch.get_num_threads()
        context = args.clients * (LONG_PROMPT + NEXT_TURN + args.tokens)
        options = f"--threads {threads} --parallel {args.clients} --ctx-size {context}".split()
        theirs = stack.enter_context(started(["llama-server", "--model", file, *options]))
        print(f"{threads} threads, answers of {args.tokens} tokens, median of {args.rounds} rounds")
        race(ours, theirs, args.clients, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
