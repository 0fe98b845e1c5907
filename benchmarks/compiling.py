"""Whether torch.compile and a static cache would repay their start-up in `bitlathe generate`.

python benchmarks/compiling.py

Run it twice: the second run finds Inductor's cache.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, CompileConfig

import bitlathe


def seconds(model: Any, tokens: int, **options: Any) -> float:
    prompt = torch.arange(100, 132)[None]
    start = time.perf_counter()
    model.generate(prompt, max_new_tokens=tokens, eos_token_id=None, do_sample=False, **options)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    bitlathe.quantize(model, bits=4)
    seconds(model, 2)
    eager = seconds(model, args.tokens)

    config = CompileConfig(mode="default", fullgraph=False)
    config._compile_all_devices = True  # type: ignore[assignment]
    options = {"cache_implementation": "static", "compile_config": config}
    first, compiled = (seconds(model, args.tokens, **options) for _ in range(2))
    print(
        f"a token takes {eager / args.tokens * 1e3:.1f} ms eagerly and "
        f"{compiled / args.tokens * 1e3:.1f} ms compiled; compiling takes {first - compiled:.1f} s"
    )
    if compiled < eager:
        tokens = (first - compiled) / (eager - compiled) * args.tokens
        print(f"compiling wins after {tokens:,.0f} tokens")


if __name__ == "__main__":
    main()
