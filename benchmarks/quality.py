"""Divergence from the float model against bits per weight: ours, llama.cpp's and bitsandbytes'.

python benchmarks/quality.py --save quality.json
python benchmarks/quality.py --save quality.json --methods --plot quality.svg

Only the decoder's layers are quantized, and each method's weights run as float32, so no kernel's
rounding of activations counts. Methods that the file of --save already holds are not run again.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import inspect
import json
import math
import shlex
import sys
import textwrap
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from bitlathe._data import evaluation
from bitlathe._quantizer import budget
from bitlathe._quantizer.calibration import statistics
from bitlathe._quantizer.conversion import measure_targets
from bitlathe._quantizer.draft import self_sample
from bitlathe._quantizer.gguf_types import TYPES
from bitlathe._quantizer.plan import QuantizeOptions, make_plan
from bitlathe._quantizer.running import Input, read_inputs
from bitlathe._weight.gptq import Gptq, Hessian
from bitlathe._weight.grids import TWO_LEVEL, ZeroPoint
from bitlathe._weight.rounding import (
    Scheme,
    level_factors,
    quantize_weight,
    round_weight,
    store_factors,
)
from bitlathe_core.format import StoredWeight, dequantize, pack_codes

METHODS = (
    "Q4_0 gguf:Q4_0 bytes:4 bytes:3 self:4 imatrix:Q4_0 imatrix:Q4_K gguf:Q4_K imatrix:Q3_K "
    "gguf:Q3_K imatrix:IQ4_NL gguf:IQ4_NL imatrix:IQ4_XS gguf:IQ4_XS imatrix:Q2_K gguf:Q2_K "
    "imatrix:Q5_K gguf:Q5_K imatrix:Q6_K gguf:Q6_K imatrix:Q5_0 gguf:Q5_0 imatrix:Q8_0 gguf:Q8_0 "
    "self:3 plain:4 vllm:4 bytes:5 bytes:2 self:5 self:2 self:6 plain:3 plain:5 plain:6"
)
FAMILIES = {
    "plain": ("bitlathe, no calibration", "#7aa6d6", "o"),
    "self": ('bitlathe, "self"', "#1f5fa8", "o"),
    "bytes": ('bitlathe, "self", group 32, scale_bits=8', "#0a9a6a", "D"),
    "budget": ('bitlathe, "self" and average_bits', "#555555", "D"),
    "vllm": ('bitlathe, "self", compressed-tensors', "#8c6d31", "P"),
    "gguf": ('bitlathe, "self", GGUF types', "#7b4fa3", "s"),
    "imatrix": ("llama.cpp, importance matrix", "#d9822b", "s"),
    "Q4_0": ("llama.cpp Q4_0", "#b3261e", "^"),
    "NF4": ("bitsandbytes NF4", "#c2579a", "v"),
}
GROUP, WINDOW, WINDOWS = 64, 512, 7


def texts(tokenizer: Any) -> dict[str, list[Tensor]]:
    """Windows of each kind. The conversations were written for this by a language model."""

    def windows(text: str, count: int) -> list[Tensor]:
        return list(torch.tensor([tokenizer(text).input_ids[: count * WINDOW]]).split(WINDOW, 1))

    chats = json.loads(Path(__file__).with_name("quality_chat.json").read_text(encoding="utf-8"))
    chats = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
    code = inspect.getsource(shlex.shlex) + inspect.getsource(textwrap.TextWrapper)
    return {
        "prose": windows(evaluation.default_text()[:30000], WINDOWS),
        "code": windows(code, WINDOWS),
        "chat": [window for chat in chats for window in windows(chat, 1)],
    }


def find_ggml() -> Path | None:
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        return None
    return next(Path(package.origin).parent.glob("lib/*ggml-base.*"), None)


def rows_to_join(name: str, values: Tensor) -> int:
    """Blocks of 256 do not divide these models' rows, for which llama.cpp would take other types.

    Rows are joined into one instead, for both quantizers, so that every layer has the real type.
    """
    block = 256 if name.endswith(("_K", "_XS")) else 32
    return block // math.gcd(block, values.shape[1])


def ggml_type(library: Path, name: str, values: Tensor, hessian: Hessian) -> tuple[Tensor, int]:
    """ggml's own quantizer, with an importance matrix, and the bytes that it wrote."""
    import gguf

    quantize = ctypes.CDLL(str(library)).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    quantize.argtypes = ctypes.c_int, pointer, pointer, count, count, count, pointer
    kind, joined = gguf.GGMLQuantizationType[name], rows_to_join(name, values)
    rows = values.reshape(len(values) // joined, -1).contiguous()
    weights = (hessian.matrix.diagonal() / hessian.samples).repeat(joined)
    blocks = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    quantize(kind, rows.data_ptr(), blocks.ctypes.data, 0, *rows.shape, weights.data_ptr())
    return torch.from_numpy(gguf.dequantize(blocks, kind)).view_as(values), blocks.nbytes


def our_type(name: str, values: Tensor, hessian: Hessian) -> tuple[Tensor, int]:
    """The steps of `round_weight`, with the scales found for joined rows, and GPTQ on real ones."""
    import gguf

    scheme, joined, gptq = TYPES[name], rows_to_join(name, values), Gptq(hessian)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    size = values.numel() // block_values * block_bytes  # in the file, which is less than in memory
    if joined == 1:
        return ours(values, hessian, scheme)[0], size
    rows = values.reshape(len(values) // joined, -1)
    info, levels = scheme.info(*rows.shape), scheme.grid.levels(scheme.bits, values.device)
    stored = StoredWeight.zeros(info, values.device)
    store_factors(scheme.grid, rows, info, stored, gptq.residual_importance.repeat(joined), True)
    scales, offsets = (it.reshape(len(values), -1) for it in level_factors(stored, info))
    codes = gptq.codes(values, scales, offsets, levels, info.group_length).reshape(rows.shape)
    stored.codes.copy_(pack_codes(codes, info.bits))
    return dequantize(stored, info).view_as(values), size


def ours(values: Tensor, hessian: Hessian | None, scheme: Scheme) -> tuple[Tensor, int]:
    weight = round_weight("quality", values, scheme.bits, scheme.group_size, [hessian], scheme.grid)
    return weight.dequantize(), weight.nbytes


def q4_0(values: Tensor) -> tuple[Tensor, int]:
    import gguf

    blocks = gguf.quantize(values.numpy(), gguf.GGMLQuantizationType.Q4_0)
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0)), blocks.nbytes


def nf4(values: Tensor) -> tuple[Tensor, int]:
    """With its scales quantized too, which is its smaller form."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(values, blocksize=64, compress_statistics=True, quant_type="nf4")
    size = codes.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes
    return dequantize_4bit(codes, state).view_as(values), size


class Subject:
    """A model, with what all methods share. These are the steps of `bitlathe.quantize`."""

    def __init__(self, name: str, sample: Path | None, ggml: Path) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        self.sample, self.ggml = sample, ggml
        self.targets = [
            t for t in make_plan(self.model, QuantizeOptions()).targets if not t.is_head
        ]
        self.floats = [target.slots[0].tensor.data for target in self.targets]
        self.texts = texts(AutoTokenizer.from_pretrained(name))
        self.references = {
            kind: [evaluation.predict(self.model, window) for window in windows]
            for kind, windows in self.texts.items()
        }

    @cached_property
    def inputs(self) -> list[Input]:
        if self.sample and self.sample.exists():
            return read_inputs(self.model, torch.load(self.sample))
        batches = self_sample(self.model, self.targets)
        if self.sample:
            torch.save(batches, self.sample)
        return read_inputs(self.model, batches)

    @cached_property
    def hessians(self) -> dict[int, list[Hessian | None]]:
        return dict(statistics(self.model, self.targets, self.inputs))

    @cached_property
    def sensitivities(self) -> list[float]:
        return measure_targets(self.model, self.targets, self.inputs)[0]

    def weights(self, method: str) -> list[tuple[Tensor, int]]:
        family, _, setting = method.partition(":")
        if family in ("Q4_0", "NF4"):
            return list(map(q4_0 if family == "Q4_0" else nf4, self.floats))
        if family == "plain":
            return [ours(values, None, Scheme(int(setting), GROUP)) for values in self.floats]
        pairs = []
        for index, values in enumerate(self.floats):
            (hessian,) = self.hessians[index]
            assert hessian is not None  # every layer of a dense model sees the inputs
            pairs.append((values, hessian))
        if family == "imatrix":
            return [ggml_type(self.ggml, setting, *pair) for pair in pairs]
        if family == "gguf":
            return [our_type(setting, *pair) for pair in pairs]
        sizes = [values.numel() for values in self.floats]
        widths = [int(float(setting))] * len(sizes)
        if family == "budget":
            widths = budget.allocate(sizes, self.sensitivities, int(float(setting) * sum(sizes)))
        rest = {"bytes": (32, TWO_LEVEL), "vllm": (GROUP, ZeroPoint())}.get(family, (GROUP,))
        return [ours(*pair, Scheme(bits, *rest)) for pair, bits in zip(pairs, widths, strict=True)]

    def measure(self, method: str) -> dict[str, float]:
        weights, sizes = zip(*self.weights(method), strict=True)
        result = {"bits": 8 * sum(sizes) / sum(values.numel() for values in self.floats)}
        self._install(weights)
        for kind, windows in self.texts.items():
            scores = evaluation.compare(self.model, windows, self.references[kind])
            result[kind] = scores.kl_divergence
        self._install(self.floats)
        return result | {"mean": sum(result[kind] for kind in self.texts) / len(self.texts)}

    def _install(self, weights: Any) -> None:
        for target, values in zip(self.targets, weights, strict=True):
            target.slots[0].tensor.data = values


def plot(results: dict[str, dict[str, float]], model: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 5), layout="constrained")
    axes, unit = figure.subplots(), results["Q4_0"]["mean"]
    for family, (label, colour, marker) in FAMILIES.items():
        names = [n for n in results if family == n.partition(":")[0]]
        points = sorted((results[name]["bits"], results[name]["mean"] / unit) for name in names)
        if points:
            line = "none" if family in ("gguf", "imatrix") else "-"
            axes.plot(*zip(*points, strict=True), marker=marker, color=colour, label=label, ls=line)
    axes.set(title=model, yscale="log", xlabel="bits per weight, with scales and offsets")
    axes.set_ylabel("KL divergence from float32, over plain Q4_0's (lower is better)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bitlathe"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def search_speed() -> None:
    values = torch.randn(4096, 4096)
    for bits in (2, 4, 8):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            quantize_weight(values, bits=bits)
            times.append(time.perf_counter() - start)
        rate = values.numel() / sorted(times)[2] / 1e6
        print(
            f"{bits} bits: {rate:.0f} million weights a second on {torch.get_num_threads()} threads"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="*", default=METHODS.split(), help=f"such as {METHODS}")
    parser.add_argument("--save", type=Path, help="a JSON file of one model's results")
    parser.add_argument("--sample", type=Path, help="a file that keeps the model's sampled text")
    parser.add_argument("--ggml", type=Path, default=find_ggml(), help="llama.cpp's libggml-base")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--speed", action="store_true", help="only time the uncalibrated search")
    args = parser.parse_args()
    if args.speed:
        return search_speed()

    saved = {"model": args.model, "results": {}}
    if args.save and args.save.exists():
        saved = json.loads(args.save.read_text())
    if saved["model"] != args.model:
        parser.error(f"{args.save} holds results for {saved['model']}; name another file")
    results = saved["results"]
    if missing := [method for method in args.methods if method not in results]:
        if not args.ggml and any(method.startswith("imatrix:") for method in missing):
            parser.error("llama.cpp's types need --ggml, or `pip install llama-cpp-python`")
        torch.set_grad_enabled(False)
        subject = Subject(args.model, args.sample, args.ggml)
        saved["tokens"] = {kind: sum(map(len, it)) for kind, it in subject.references.items()}
        for method in missing:
            results[method] = subject.measure(method)
            print(method, results[method], f"{time.process_time():.0f} s of CPU", file=sys.stderr)
            if args.save:
                args.save.write_text(json.dumps(saved, indent=1) + "\n")

    print("| method | bits per weight | prose | code | chat | mean | over Q4_0 |")
    print("| --- " * 7 + "|")
    for method, row in sorted(
        results.items(), key=lambda item: (item[1]["bits"], -item[1]["mean"])
    ):
        cells = " | ".join(f"{row[kind]:#.3g}" for kind in ("prose", "code", "chat", "mean"))
        ratio = f"{row['mean'] / results['Q4_0']['mean']:.2f}" if "Q4_0" in results else ""
        print(f"| {method} | {row['bits']:.2f} | {cells} | {ratio} |")
    if args.plot and "Q4_0" not in results:
        parser.error("--plot needs Q4_0 among the methods")
    if args.plot:
        plot(results, args.model, args.plot)


if __name__ == "__main__":
    main()
