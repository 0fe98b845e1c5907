"""Rounding a float weight to codes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from bitlathe._arguments import check_bits, check_dense, check_group_size
from bitlathe._feedback import Feedback, Moments
from bitlathe._matrix import Matrix
from bitlathe._search import Grid, Search, guess_importance
from bitlathe._weight import QuantizedWeight, blank_weight, check_weight_shape
from bitlathe_core.format import StoredWeight, WeightInfo, pack_codes

# Values at a time, which bounds the scratch memory. A CPU's search must stay in its caches.
_CHUNK = 2**19
_LARGE_CHUNK = 2**24


def quantize_weight(
    tensor: Tensor, *, bits: int = 4, group_size: int | None = 64
) -> QuantizedWeight:
    """Quantizes a float [N, K] weight, or [E, N, K] fused experts, on the tensor's device.

    `bits` is 1 to 8. `group_size` inputs share a scale and an offset: a positive multiple of 16,
    or None for one group per row. Each group's pair is searched for the least error as it will be
    stored: in float16, or in float32 where the values need its range.
    """
    return round_weight("quantize_weight", tensor, bits, group_size)


def round_weight(
    operation: str,
    tensor: Tensor,
    bits: int,
    group_size: int | None,
    moments: Sequence[Moments | None] | None = None,
) -> QuantizedWeight:
    """`quantize_weight`, with errors that begin with `operation`.

    `moments` has an entry for the matrix or for each expert: its inputs, where they are known.
    """
    bits, group_size = check_bits(operation, bits), check_group_size(operation, group_size)
    check_dense(operation, "the weight", tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"{operation}: the weight must have a float dtype, got {tensor.dtype}")
    check_weight_shape(operation, "the weight", tensor)
    info = WeightInfo(tensor.shape[-2], tensor.shape[-1], bits, group_size, torch.float16)
    if tensor.is_meta or not tensor.numel():
        return blank_weight(info, tensor.shape[:-2], tensor.device)
    experts = tensor.detach().unbind() if tensor.ndim == 3 else [tensor.detach()]
    pairs = list(zip(experts, moments or [None] * len(experts), strict=True))
    with torch.inference_mode(False):
        try:
            matrices = [_round_matrix(operation, *pair, info) for pair in pairs]
        except _NeedsFloat32:
            info = info._replace(scale_dtype=torch.float32)
            matrices = [_round_matrix(operation, *pair, info) for pair in pairs]
    return QuantizedWeight._of(matrices, experts=tensor.ndim == 3)


class _NeedsFloat32(Exception):
    """Some group's values are too large or too small for a float16 scale and offset."""


def _round_matrix(
    operation: str, values: Tensor, moments: Moments | None, info: WeightInfo
) -> Matrix:
    n, k, top = info.n, info.k, 2**info.bits - 1
    codes = torch.empty(n, info.row_bytes, dtype=torch.uint8, device=values.device)
    scales = torch.empty(n, info.groups, dtype=info.scale_dtype, device=values.device)
    offsets = torch.empty_like(scales)
    width = info.groups * info.group_length
    feedback = None if moments is None else Feedback(moments)
    importance = guess_importance(values) if feedback is None else feedback.importance
    search = Search(importance, info.group_length, measured=feedback is not None)
    step = min(n, max(1, (_CHUNK if values.is_cpu else _LARGE_CHUNK) // width))
    scratch = torch.empty(step, width, dtype=torch.float32, device=values.device)
    for start in range(0, n, step):
        rows = slice(start, start + step)
        chunk = scratch[: min(step, n - start)]
        chunk[:, :k] = values[rows]
        if width > k:  # repeating the last value leaves a short group's range as it is
            chunk[:, k:] = chunk[:, k - 1 : k].clone()
        groups = chunk.view(-1, info.groups, info.group_length)
        low, high = groups.amin(-1), groups.amax(-1)
        if not (high - low).max().isfinite():
            row = start + int((high - low).isfinite().all(-1).int().argmin())
            raise ValueError(
                f"{operation}: the weight must be finite, with a range that float32 holds, but row "
                f"{row} has a NaN, an infinity or such a range; repair or skip this weight"
            )
        plain = Grid(*_span(low[..., None], high[..., None], top, info.scale_dtype), top)
        grid = search.improve(groups, plain)
        scales[rows], offsets[rows] = grid.scales[..., 0], grid.offsets[..., 0]
        if feedback is None:
            nearest = grid.round_(groups).flatten(1)[:, :k]
            codes[rows] = pack_codes(nearest.to(torch.int16).to(torch.uint8), info.bits)
    if feedback is not None:
        step = max(1, _LARGE_CHUNK // k)
        for rows in (slice(start, start + step) for start in range(0, n, step)):
            grid = Grid(scales[rows], offsets[rows], top)
            codes[rows] = pack_codes(
                feedback.codes(values[rows], grid, info.group_length), info.bits
            )
    return Matrix.pack(StoredWeight(codes, scales, offsets), info, None)


def _span(low: Tensor, high: Tensor, top: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scales and offsets with which the codes 0 to `top` reach from `low` to `high`."""
    ideal = (high - low) / top
    if dtype == torch.float32:
        return ideal, low
    # Rounded outwards, so that no value lies beyond the codes' reach.
    offsets = -_float16_above(-low)
    scales = _float16_above((high - offsets) / top)
    # A step may be a little longer than the ideal, or be lost in the values' own float16 precision.
    allowed = torch.maximum(ideal * 1.125, torch.maximum(-low, high) * 2**-10)
    if not ((scales <= allowed) & scales.isfinite()).all():
        raise _NeedsFloat32
    return scales, offsets


def _float16_above(values: Tensor) -> Tensor:
    """The least float16 numbers that are not below the values."""
    nearest = values.half()
    # Floats of one sign are ordered like their bits, and negative ones the other way round.
    bits = nearest.view(torch.int16)
    return (bits + (nearest < values) * (bits >> 15 | 1)).view(torch.float16)
