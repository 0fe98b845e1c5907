"""torch's own kernels, which are peers on several devices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from bitlathe._bench.entrant import TILE, Entrant, Peer, Problem, random_tile
from bitlathe_core.tensors import dtype_name


def float_peer(family: str, dtype: torch.dtype, tolerance: float) -> Peer:
    """The unquantized `linear`, which meets every width."""
    return Peer(family, dtype_name(dtype), range(1, 9), partial(_linear, dtype, tolerance))


def _linear(dtype: torch.dtype, tolerance: float, problem: Problem) -> Entrant:
    tile = torch.randn(TILE, problem.k, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight = problem.tiled(tile).to(problem.device)
    weights = [weight.clone() for _ in range(problem.copies(weight.nbytes))]

    def bind(x: torch.Tensor) -> list[partial[torch.Tensor]]:
        x = x.to(dtype)
        return [partial(torch.nn.functional.linear, x, w) for w in weights]

    return Entrant(bind, tile.float(), weight.nbytes, tolerance)


def int4(
    problem: Problem,
    dtype: torch.dtype,
    pack: Callable[[torch.Tensor], torch.Tensor],
    multiply: Callable[..., torch.Tensor],
) -> Entrant:
    """An int4 kernel on input of `dtype`. `pack` lays out the [N, K] codes for `multiply`."""
    group = problem.nearest_group((32, 64, 128, 256))
    codes, scales, values = random_tile(problem.k, 4, group)
    packed = pack(problem.tiled(codes))
    scales = problem.tiled(scales).T.to(dtype)
    factors = torch.stack([scales, torch.zeros_like(scales)], -1).contiguous().to(problem.device)
    size = packed.nbytes + factors.nbytes
    weights = [(packed.clone(), group, factors.clone()) for _ in range(problem.copies(size))]

    def bind(x: torch.Tensor) -> list[partial[torch.Tensor]]:
        x = x.to(dtype)
        return [partial(multiply, x, *weight) for weight in weights]

    return Entrant(bind, values, size, tolerance=0.05)


def gpu_int4(problem: Problem, dtype: torch.dtype, inner_k_tiles: int) -> Entrant:
    def pack(codes: torch.Tensor) -> torch.Tensor:
        pairs = codes[:, ::2] << 4 | codes[:, 1::2]  # the first is in the high half
        return torch._convert_weight_to_int4pack(pairs.to(problem.device), inner_k_tiles)

    return int4(problem, dtype, pack, torch._weight_int4pack_mm)
