"""Loading a GGUF file with 256 experts in each of 40 layers: the time, the peak memory, and a step.

python benchmarks/experts.py FOLDER --gigabytes 4

It writes a Qwen3-MoE of about that size into FOLDER, with random blocks of Q4_K_M's types and
Qwen3.5-35B-A3B's experts at 20 GB, and loads it in a new process. Linux only.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from loading import status_bytes

import bitlathe

VOCABULARY, HEAD, STEPS = 32_000, 128, 24
Q4_K, Q6_K, F32 = (gguf.GGMLQuantizationType[name] for name in ("Q4_K", "Q6_K", "F32"))
_SCALES_AT = {Q4_K: (0, 2), Q6_K: (208,)}
Table = dict[str, tuple[tuple[int, ...], gguf.GGMLQuantizationType]]


def tensors(layers: int, experts: int, width: int, inner: int) -> Table:
    table: Table = {
        "token_embd": ((VOCABULARY, width), Q4_K),
        "output": ((VOCABULARY, width), Q6_K),
        "output_norm": ((width,), F32),
    }
    for layer in range(layers):
        own: Table = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), ((width,), F32)),
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), ((HEAD,), F32)),
            **dict.fromkeys(("attn_q", "attn_output"), ((width, width), Q4_K)),
            **dict.fromkeys(("attn_k", "attn_v"), ((2 * HEAD, width), Q4_K)),
            "ffn_gate_inp": ((experts, width), F32),
            **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), ((experts, inner, width), Q4_K)),
            "ffn_down_exps": ((experts, width, inner), Q6_K if layer % 2 else Q4_K),
        }
        table |= {f"blk.{layer}.{name}": it for name, it in own.items()}
    return table


def random_data(shape: tuple[int, ...], kind: gguf.GGMLQuantizationType) -> np.ndarray:
    random = np.random.default_rng(0)
    if kind == F32:
        return random.normal(len(shape) == 1, 0.02, shape).astype("f4")
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(4099, size), dtype="u1")
    for at in _SCALES_AT[kind]:
        blocks[:, at : at + 2] = np.array([2**-14], "f2").view("u1")
    return np.resize(blocks, math.prod(shape) // values * size)


def write(path: Path, layers: int, experts: int, width: int, inner: int) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_context_length(4096)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_expert_feed_forward_length(inner)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(8)
    writer.add_head_count(width // HEAD)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    table = tensors(layers, experts, width, inner)
    for name, (shape, kind) in table.items():
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(
            f"{name}.weight", in_bytes, np.dtype("u1"), math.prod(in_bytes), kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for shape, kind in table.values():
        writer.write_tensor_data(random_data(shape, kind))
    writer.close()


class Clock:
    """A streamer that notes when the prompt and each token come."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def active_bytes(model: Any) -> float:
    """Of the weights that one token reads."""
    share = model.config.num_experts_per_tok / model.config.num_experts
    return float(
        sum(
            getattr(weight, "quantized", weight).nbytes * (share if ".experts." in name else 1)
            for name, weight in model.named_parameters()
            if "embed_tokens" not in name
        )
    )


def measure(path: Path) -> str:
    from transformers import Qwen3MoeForCausalLM  # noqa: F401  (so that the import is not timed)

    size, before, start = path.stat().st_size, status_bytes("VmRSS"), time.perf_counter()
    model = bitlathe.load(path)
    loaded = time.perf_counter()
    clock = Clock()
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=STEPS, do_sample=False, streamer=clock)
    step, active = statistics.median(np.diff(clock.times[1:])), active_bytes(model)
    peak = status_bytes("VmHWM")
    return (
        f"{size / 1e9:.2f} GB, {bitlathe.explain(model)}\n"
        f"loading: {loaded - start:.1f} s, {size / 1e6 / (loaded - start):.0f} MB/s\n"
        f"first token: {clock.times[1] - loaded:.1f} s later\n"
        f"a step: {step * 1e3:.1f} ms for {active / 1e9:.2f} GB, {active / 1e9 / step:.1f} GB/s\n"
        f"times the file: the model {model.get_memory_footprint() / size:.3f}, the peak "
        f"{peak / size:.3f}, or {(peak - before) / size:.3f} without the imports"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--experts", type=int, default=256)
    args = parser.parse_args()
    area = args.gigabytes * 1e9 / (args.layers * args.experts * 3 * 0.605)  # bytes a weight
    inner = 512 if area >= 512 * 1024 else 256
    sizes = args.layers, args.experts, 256 * max(1, round(area / inner / 256)), inner
    path = args.folder / f"experts-{'-'.join(map(str, sizes))}.gguf"
    if not path.exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        write(path.with_suffix(".part"), *sizes)
        path.with_suffix(".part").rename(path)
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        print(fresh.submit(measure, path).result())


if __name__ == "__main__":
    main()
