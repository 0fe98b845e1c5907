"""The layout that CANN's weight-quantized matmul reads.

It computes `(code + zero) * scale` from signed codes, with both factors in the dtype of x. A weight
is cut along N into panels, each narrow enough for one call. A panel has five parts:

    codes            [K, N] int8, or [K, N / 8] int32 with eight codes each, the first lowest
    scales, zeros    [groups, N] in float16, and both again in bfloat16

Three parts on the end serve only to give back the stored format exactly: its scales, its offsets,
and the codes of the flat groups. A flat group has a scale of zero, or one so small beside its
offset that no float16 zero spans the two. It is held as codes of 1, with its value as the scale.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from bitlathe_core.contract import Layout, Parts
from bitlathe_core.format import StoredWeight, WeightInfo, pack_codes, unpack_codes

MAX_SIZE = 65535
"""The largest K and N of one call."""
PANEL = MAX_SIZE // 64 * 64
DTYPES = (torch.float16, torch.bfloat16)

_PANEL_PARTS = 1 + 2 * len(DTYPES)
_MAX_ZERO = 2**15


def panels(parts: Parts, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The codes, scales and zeros of each panel, for an x of this dtype."""
    scales = 1 + 2 * DTYPES.index(dtype)
    for start in range(0, len(parts) - 3, _PANEL_PARTS):
        yield parts[start], parts[start + scales], parts[start + scales + 1]


class _Panels(Layout):
    """Both directions work on the CPU, which has all the operators on bytes that they need."""

    name = "ascend-panels"

    def pack(self, weight: StoredWeight, info: WeightInfo) -> Parts:
        scales, offsets = weight.scales.cpu().float(), weight.offsets.cpu().float()
        flat, middle = _flat_groups(scales, offsets), 2 ** (info.bits - 1)
        zeros = (offsets / scales + middle).where(~flat & (scales != 0), 0)
        scales = scales.where(~flat, offsets + scales * (middle - 0.5))

        codes = unpack_codes(weight.codes.cpu(), info.bits, info.k)
        in_flat = _spread(flat, info)
        signed = (codes - middle).masked_fill_(in_flat, 1)  # wraps to two's complement
        parts = []
        for first in range(0, info.n, PANEL):
            rows = slice(first, first + PANEL)
            parts.append(_narrowed(signed[rows].T.contiguous(), info.bits))
            parts += [factor[rows].T.to(dtype) for dtype in DTYPES for factor in (scales, zeros)]
        device = weight.codes.device
        moved = [part.contiguous().to(device) for part in parts]
        return *moved, weight.scales, weight.offsets, codes[in_flat].to(device)

    def unpack(self, parts: Parts, info: WeightInfo) -> StoredWeight:
        scales, offsets, flat_codes = parts[-3:]
        signed = torch.cat([_widened(codes.cpu()).T for codes, _, _ in panels(parts, DTYPES[0])])
        codes = (signed + 2 ** (info.bits - 1)) & (2**info.bits - 1)
        flat = _flat_groups(scales.cpu().float(), offsets.cpu().float())
        codes[_spread(flat, info)] = flat_codes.cpu()
        return StoredWeight(pack_codes(codes, info.bits).to(scales.device), scales, offsets)


def _flat_groups(scales: Tensor, offsets: Tensor) -> Tensor:
    return offsets.abs() > scales.abs() * _MAX_ZERO


def _spread(per_group: Tensor, info: WeightInfo) -> Tensor:
    return per_group.repeat_interleave(info.group_length, dim=1)[:, : info.k]


def _narrowed(signed: Tensor, bits: int) -> Tensor:
    if bits > 4 or signed.shape[1] % 8:
        return signed.view(torch.int8)
    return (signed[:, 0::2] & 15 | signed[:, 1::2] << 4).view(torch.int32)


def _widened(codes: Tensor) -> Tensor:
    """A byte for each code. Only the bits that the code was held in are set."""
    as_bytes = codes.view(torch.uint8)
    if codes.dtype == torch.int8:
        return as_bytes
    return torch.stack([as_bytes & 15, as_bytes >> 4], dim=-1).flatten(1)


PANELS: Layout = _Panels()
