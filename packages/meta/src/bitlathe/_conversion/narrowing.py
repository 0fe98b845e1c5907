"""Holding scales and offsets in 16 bits where that is enough."""

from __future__ import annotations

import torch
from torch import Tensor


def narrow_exactly(scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """float32 factors in 16 bits, if that changes none."""
    for dtype in (torch.float16, torch.bfloat16):
        if all(torch.equal(factor.to(dtype).float(), factor) for factor in (scales, offsets)):
            return scales.to(dtype), offsets.to(dtype)
    return scales, offsets


def narrow(scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """float32 factors in 16 bits: exactly if they can be, and else rounded if float16 has room."""
    scales, offsets = narrow_exactly(scales, offsets)
    if scales.dtype != torch.float32:
        return scales, offsets
    for factor in filter(Tensor.numel, (scales, offsets)):
        # A few dead groups, far below float16's range, do not double the others' size.
        allowed = factor.abs().clamp_(min=factor.abs().mean()).mul_(2**-11)
        if not (factor.half().float().sub_(factor).abs_() <= allowed).all():
            return scales, offsets
    return scales.half(), offsets.half()
