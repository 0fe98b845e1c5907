"""Short races at 4 bits: of `linear` against torch's, and of the engine against transformers."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch

from bitlathe._base.capture import can_capture
from bitlathe._bench import ours
from bitlathe._bench.cuda import in_graph
from bitlathe._bench.entrant import Problem
from bitlathe._bench.race import Runner, race
from bitlathe._bench.torch_peers import float_peer
from bitlathe._engine.native import NativeRunner
from bitlathe._engine.sampling import Sampling
from bitlathe._engine.scheduler import Scheduler
from bitlathe._engine.sequence import Request
from bitlathe._models.quantizing import quantize
from bitlathe._verify import engine
from bitlathe._verify.checks import RACE, Check, Figures, Refused
from bitlathe_core.tensors import dtype_name

_SECONDS = 0.25
_WORKING_SET = 512 << 20
"""Beyond the caches of any GPU, and of most CPUs."""


def checks(backend: str, device: torch.device, shrink: int) -> Iterator[Check]:
    size = (4096 if device.type == "cpu" else 8192) // shrink
    problem = Problem(size, size, 64, device, max(1, _WORKING_SET // shrink**4))
    yield Check(RACE, "generation", partial(_generation, device, shrink))
    modes = ("eager", "graph") if can_capture(device) else ("eager",)
    for rows, mode in product((1, 16, 128, 512) if shrink == 1 else (1,), modes):
        name = f"{size} x {size}, {rows} row{'s' * (rows > 1)}, {mode}"
        yield Check(RACE, name, partial(_race, backend, problem, rows, mode))


def _generation(device: torch.device, shrink: int) -> Figures:
    """Greedy tokens of a few random layers: on a GPU, with the widths of an 8B."""
    width = max(64, (1024 if device.type == "cpu" else 4096) // shrink)
    layers, tokens, streams = (4, 32, (1, 16)) if shrink == 1 else (1, 2, (2,))
    sizes = {"intermediate_size": width * 7 // 2, "vocab_size": 2 * width}
    sizes |= {"num_attention_heads": width // 128 or 1, "num_key_value_heads": width // 512 or 1}
    with torch.device(device):
        floats = engine.tiny_model("llama", width, num_hidden_layers=layers, **sizes)
    floats = floats.eval().bfloat16()
    ours = copy.deepcopy(floats)
    quantize(ours)
    scheduler = Scheduler(
        ours.float() if device.type == "cpu" else ours, cache_size=1 << 28, draft="none"
    )

    def rates(count: int) -> Figures:
        ids = torch.arange(count)[:, None]
        requests = [Request(prompt, tokens, Sampling(0)) for prompt in ids.tolist()]
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        ids, mask = ids.to(device), torch.ones_like(ids, device=device)
        runs: dict[str, Callable[[], object]] = {
            "ours": partial(engine.answer, scheduler, requests),
            "bfloat16": lambda: floats.generate(ids, attention_mask=mask, **options).cpu(),
        }
        return {name: count * tokens / _seconds(run) for name, run in runs.items()}

    is_native = isinstance(scheduler.models.runner, NativeRunner)
    return {
        "kernel": f"{layers} layers of {width}, {'native step' if is_native else 'own forward'}",
        "tokens_per_second": {str(count): rates(count) for count in streams},
    }


def _seconds(run: Callable[[], object]) -> float:
    """Of a second run, which finds its kernels compiled."""
    run()
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _race(backend: str, problem: Problem, rows: int, mode: str) -> Figures:
    dtype = torch.float32 if problem.device.type == "cpu" else torch.float16
    x = torch.randn(rows, problem.k).to(problem.device, dtype)
    with torch.inference_mode():
        mine = ours.build(problem, 4, False)
        chosen, _, kernel = mine.describe(x).partition(": ")
        if chosen != backend:
            raise Refused(f"{chosen} got the call")
        entrants = [mine, float_peer("torch", dtype, 1e-2).build(problem)]
        if mode == "graph":
            entrants = [in_graph(entrant, problem) for entrant in entrants]
        runners = [Runner(entrant, x, problem.n) for entrant in entrants]
        race(runners, _SECONDS)
    return {
        "kernel": kernel,
        "dtype": dtype_name(dtype),
        "seconds": runners[0].seconds,
        "float_seconds": runners[1].seconds,
    }
