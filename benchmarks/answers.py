"""What a schema and a stream cost one client of `bitlathe serve`, with drafts turned off.

python benchmarks/answers.py MODEL

Every answer has the same length. The kinds take turns, and each is compared with its round's first.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
import urllib.request
from typing import Any

from serving import BITLATHE, Server, started

CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "population": {"type": "integer"},
        "size": {"enum": ["small", "large"]},
        "description": {"type": "string", "maxLength": 80},
    },
    "required": ["name", "population", "size", "description"],
    "additionalProperties": False,
}
KINDS: dict[str, dict[str, Any]] = {
    "plain": {"ignore_eos": True},
    "streamed": {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}},
    "schema": {"json_schema": {"type": "array", "items": CITY, "minItems": 100}},
}


def seconds(server: Server, fields: dict[str, Any], tokens: int) -> float:
    """The reply is parsed afterwards, since the client shares the server's cores."""
    messages = [{"role": "user", "content": "Describe the cities of Italy in JSON."}]
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0} | fields
    url, start = f"{server.client.base_url}chat/completions", time.perf_counter()
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        reply = response.read()
    taken = time.perf_counter() - start
    if b'"completion_tokens":%d,' % tokens not in reply:
        raise RuntimeError(f"the answer does not have {tokens} tokens: {reply[-500:]!r}")
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with started([*BITLATHE, "serve", args.model, "--draft=none"]) as server:
        for fields in KINDS.values():
            seconds(server, fields, 2)
        rounds = [
            [seconds(server, fields, args.tokens) for fields in KINDS.values()]
            for _ in range(args.rounds)
        ]
    print(f"{'':10}tokens/s  of plain, and its range")
    for at, kind in enumerate(KINDS):
        speed = args.tokens / statistics.median(times[at] for times in rounds)
        shares = sorted(times[0] / times[at] for times in rounds)
        share = f"{statistics.median(shares):.3f} ({shares[0]:.3f} to {shares[-1]:.3f})"
        print(f"{kind:10}{speed:8.1f}  {share}")


if __name__ == "__main__":
    main()
