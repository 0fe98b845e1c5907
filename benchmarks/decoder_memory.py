"""What `generate` holds beyond a model's weights and cache, at its peak and afterwards.

python benchmarks/decoder_memory.py --model 135m --prompt 16 32000
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import re
from pathlib import Path

import torch
from random_llama import llama_1b, random_model, smollm2_135m

import bitlathe
from bitlathe_core.decoder import PAGE, CacheShape, KeysValues

STEPS = 32


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def settle() -> float:
    """Returns freed memory to the system, and starts a new peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["135m", "1b"], default="1b")
    parser.add_argument("--prompt", type=int, nargs="+", default=[16, 2048])
    args = parser.parse_args()
    config = llama_1b(16) if args.model == "1b" else smollm2_135m(30)
    model = random_model(config)
    bitlathe.quantize(model, bits=4)
    layer = KeysValues(config.num_key_value_heads, config.head_dim)
    [page] = CacheShape((layer,) * config.num_hidden_layers).page_bytes
    start = settle()
    for length in args.prompt:
        ids = torch.randint(config.vocab_size, (1, length))
        model.generate(ids, max_new_tokens=STEPS, do_sample=False, eos_token_id=None)
        cache = -(-(length + STEPS - 1) // PAGE) * page / 1e6
        peak = megabytes("VmHWM") - start - cache
        print(
            f"a prompt of {length:,}: a cache of {cache:,.0f} MB, {peak:,.0f} MB more at the peak, "
            f"{settle() - start:,.0f} MB held afterwards"
        )


if __name__ == "__main__":
    main()
