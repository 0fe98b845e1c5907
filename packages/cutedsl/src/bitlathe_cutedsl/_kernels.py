"""Picks the variant and the grid for a call, and launches it."""

from __future__ import annotations

import torch

from bitlathe_core.contract import Kernel, LinearCall, Parts, Refusal
from bitlathe_core.tensors import aligned, check_memory
from bitlathe_cutedsl import _compiler, _runtime
from bitlathe_cutedsl._variant import MAX_WARPS, OUTPUTS, WARP, WIDEST_LOAD, Variant

FEW_ROWS = 16
"""Above this it counts as a fallback: it unpacks the weight again for every tile of rows."""
MAX_SIZE = 2**27
"""Of the rows, N and K. The kernel counts the bits of a row in 32-bit integers."""
MAX_BLOCKS = 2**31 - 1


def linear(call: LinearCall, *, signed: bool = False) -> Kernel | Refusal:
    """The kernel is compiled when it first runs. If `signed`, the parts are codes and scales."""
    device, rows, info = call.device, call.rows, call.weight
    if isinstance(target := _runtime.target(device), Refusal):
        return target
    variant = Variant.of(call, signed)
    span, tile = variant.span, variant.rows
    blocks = _pieces(info.n, OUTPUTS) * _pieces(rows, tile)
    if max(rows, info.n, info.k) > MAX_SIZE or blocks > MAX_BLOCKS:
        return Refusal(
            f"{rows} rows and a weight of [{info.n}, {info.k}]; it takes sizes up to {MAX_SIZE}, "
            f"and {MAX_BLOCKS} tiles of {tile} rows and {OUTPUTS} outputs"
        )
    threads = WARP * min(MAX_WARPS, _pieces(info.k // span, WARP))
    sizes = rows, info.n, info.k, info.group_length, blocks, threads
    part_bytes = info.stored_bytes[: 2 if signed else 3]
    function = None

    def run(x: torch.Tensor, parts: Parts, bias: torch.Tensor | None) -> torch.Tensor:
        nonlocal function
        for part, nbytes in zip(parts, part_bytes, strict=True):
            check_memory("cutedsl", part, nbytes, device)
        if function is None:
            function = _compiler.launcher(variant, target)
        codes, scales = parts[:2]
        offsets = None if signed else parts[2]
        if span > 1:  # Copying a misaligned view costs less than narrow loads would.
            x, codes = aligned(x, WIDEST_LOAD), aligned(codes, WIDEST_LOAD)
        out = x.new_empty((*x.shape[:-1], info.n))
        _runtime.launch(function, device, (x, codes, scales, offsets, bias, out), sizes)
        return out

    return Kernel(str(variant), run, fallback=rows > FEW_ROWS)


def _pieces(size: int, piece: int) -> int:
    return -(-size // piece)
