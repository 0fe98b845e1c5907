"""`bitlathe serve` under 64 clients, of which some stall, leave or send too much. Linux.

python benchmarks/soak.py MODEL [--seconds 600]

For each tenth of the time it prints how long /health took, the server's resident size, and how the
requests ended. The cache is small, so that it is full after the first tenth.
"""

from __future__ import annotations

import argparse
import http.client
import json
import random
import statistics
import threading
import time
from collections import Counter
from contextlib import closing
from typing import Any, NamedTuple

from serving import BITLATHE, started

CHAT = "/v1/chat/completions"
STALL_SECONDS = 40
"""Longer than the server waits."""


class Client(NamedTuple):
    kind: str
    copies: int
    path: str = CHAT
    fields: dict[str, Any] = {}  # noqa: RUF012
    body: bytes = b""
    """Sent in place of a question with `fields`."""


def history(arguments: str, count: int) -> bytes:
    call = {"function": {"name": "f", "arguments": arguments}}
    return json.dumps({"messages": [{"role": "assistant", "tool_calls": [call] * count}]}).encode()


def clients() -> list[Client]:
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    endless = {"stream": True, "max_tokens": 2000, "ignore_eos": True}
    wordy = endless | {"n": 80, "logprobs": True, "top_logprobs": 20}
    long = json.dumps({"messages": [{"role": "user", "content": "word " * 50_000}]}).encode()
    return [  # the last two are just small enough to be parsed
        Client("plain", 14),
        Client("streamed", 14, fields={"stream": True}),
        Client("schema", 6, fields={"json_schema": schema}),
        Client("anthropic", 6, "/v1/messages", {"stream": True}),
        Client("leaves", 8, fields=endless),
        Client("never reads", 2, fields=wordy),
        Client("never sends", 6),
        Client("too large", 2, body=b" " * (9 << 20)),
        Client("too long", 2, body=long),
        Client("too deep", 2, body=history('{"a":' * 190 + "1" + "}" * 190, 1200)),
        Client("too many", 2, body=history("{}", 80_000)),
    ]


def ask(client: Client, port: int, chance: random.Random, is_over: threading.Event) -> str:
    """How one request ended."""
    message = {"role": "user", "content": f"Describe city number {chance.randrange(10**6)}."}
    fields = {"messages": [message], "max_tokens": chance.randint(1, 16)} | client.fields
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        if client.kind == "never sends":
            connection.request("POST", client.path, b"{", {"Content-Length": "99"})
        else:
            connection.request("POST", client.path, client.body or json.dumps(fields))
        if client.kind.startswith("never"):
            is_over.wait(STALL_SECONDS)
            return "stalled"
        response = connection.getresponse()
        text = response.read(1 if client.kind == "leaves" else None)
    if response.status != 200:
        is_over.wait(chance.uniform(1, 5))
        return str(response.status)
    return "failed midway" if b'"error":' in text else "left" if client.kind == "leaves" else "200"


def health_seconds(port: int) -> float:
    start = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        if (status := connection.getresponse().status) != 200:
            raise RuntimeError(f"/health gave {status}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--cache-size", default="64MB")
    args = parser.parse_args()
    is_over = threading.Event()
    endings: list[str] = []

    def keep_asking(client: Client, seed: int) -> None:
        chance = random.Random(seed)
        while not is_over.is_set():
            try:
                endings.append(ask(client, server.port, chance, is_over))
            except (OSError, http.client.HTTPException) as error:
                endings.append(f"{client.kind}: {type(error).__name__}")
                is_over.wait(1)

    with started([*BITLATHE, "serve", args.model, f"--cache-size={args.cache_size}"]) as server:
        for seed, client in enumerate(it for it in clients() for _ in range(it.copies)):
            threading.Thread(target=keep_asking, args=(client, seed), daemon=True).start()
        print("/health, ms: median, worst   resident MB   requests")
        for _ in range(10):
            end, waits, before = time.monotonic() + args.seconds / 10, [], len(endings)
            while time.monotonic() < end:
                waits.append(1e3 * health_seconds(server.port))
                time.sleep(0.1)
            print(
                f"{statistics.median(waits):19.0f} {max(waits):6.0f} "
                f"{server.resident_megabytes():13,.0f}   {dict(Counter(sorted(endings[before:])))}",
                flush=True,
            )
        is_over.set()


if __name__ == "__main__":
    main()
