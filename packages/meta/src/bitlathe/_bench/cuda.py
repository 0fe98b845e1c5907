"""The peers on an NVIDIA GPU, and facts about this one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bitlathe._bench.entrant import (
    Declined,
    Entrant,
    Missing,
    Peer,
    Problem,
    random_tile,
    torch_linear,
)
from bitlathe._registry import ready_backend

FAMILIES = ("cublas", "torch")
EXACT_FAMILIES = ("cublas",)

_CALLS_PER_GRAPH = 32


def peers(family: str, exact: bool, libraries: Mapping[str, Path]) -> list[Peer] | Missing:
    if family == "torch":
        return [Peer(family, "int4", [4], _torch_int4)]
    name = "float32" if exact else "float16"
    return [Peer(family, name, range(1, 9), partial(torch_linear, getattr(torch, name), 1e-2))]


def description() -> str:
    return f"{ready_backend('cuda').details()[f'cuda:{torch.cuda.current_device()}']}; in graphs"


def cache_bytes() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size)


def in_graph(entrant: Entrant, problem: Problem) -> Entrant:
    """Replays whole laps of the copies as a graph, since a kernel can be quicker than a launch."""
    copies = problem.copies(entrant.weight_bytes)
    laps = -(-_CALLS_PER_GRAPH // copies)

    def bind(x: torch.Tensor) -> list[Callable[[], object]]:
        calls = list(entrant.bind(x))
        calls[0]()  # compiles, and starts the libraries
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls * laps:
                output = call()

        def replay(inputs: object = calls) -> object:  # a graph does not keep its inputs alive
            graph.replay()
            return output

        return [replay]

    return replace(entrant, bind=bind, products_per_call=entrant.products_per_call * copies * laps)


def _torch_int4(problem: Problem) -> Entrant:
    if problem.n % 8 or problem.k % 128:
        raise Declined(f"N = {problem.n} and K = {problem.k} are not multiples of 8 and 128")
    group = problem.nearest_group((32, 64, 128, 256))
    codes, scales, values = random_tile(problem.k, 4, group)
    pairs = problem.tiled(codes[:, ::2] << 4 | codes[:, 1::2])  # the first is in the high half
    packed = torch._convert_weight_to_int4pack(pairs.to(problem.device), 8)
    scales = problem.tiled(scales).T.bfloat16()
    factors = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous().to(problem.device)
    size = packed.nbytes + factors.nbytes
    weights = [(packed.clone(), group, factors.clone()) for _ in range(problem.copies(size))]

    def bind(x: torch.Tensor) -> list[partial[torch.Tensor]]:
        x = x.bfloat16()  # the only dtype that this kernel takes
        return [partial(torch._weight_int4pack_mm, x, *weight) for weight in weights]

    return Entrant(bind, values, size, tolerance=0.05)
