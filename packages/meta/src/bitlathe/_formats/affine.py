"""Weights of the form `scale * (code - zero)`, which GPTQ, AWQ and compressed-tensors share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe._conversion.entry import Entry, Expansion, Kind, Packed, packed_bytes
from bitlathe._conversion.narrowing import narrow
from bitlathe_core.errors import CheckpointError
from bitlathe_core.format import StoredWeight, pack_codes, unpack_codes


class Values(NamedTuple):
    stream: Tensor
    """uint8 [N, bytes]: each row's codes in input order, as a little-endian bit stream."""
    scales: Tensor
    """[N, groups]"""
    zeros: Tensor
    """[N, groups], or anything that broadcasts to it"""


def affine(
    file: Path,
    name: str,
    shape: tuple[int, int],
    bits: int,
    group_size: int,
    read: Callable[[], Values],
    column_groups: Tensor | None = None,
) -> Entry:
    """`column_groups` is the group of each input, where activation order has shuffled them."""
    n, k = shape
    in_order = torch.arange(k) // group_size
    groups = in_order if column_groups is None else column_groups.long()
    low, high, last = int(groups.min()), int(groups.max()), int(in_order[-1])
    if low < 0 or high > last:
        raise CheckpointError(
            f"{file}: the g_idx of {name} must be from 0 to {last}, got {low if low < 0 else high}"
        )
    ordered, perm = groups.sort(stable=True)

    def read_packed() -> Packed:
        stream, scales, zeros = read()
        factors = narrow(scales.float(), -scales.float() * zeros)
        is_shuffled = not torch.equal(groups, in_order)
        if is_shuffled or k * bits % 32:  # a last word's spare bits may hold anything
            stream = pack_codes(unpack(stream, bits, k).index_select(1, perm), bits)
        return Packed(StoredWeight(stream, *factors), perm.int() if is_shuffled else None)

    def read_floats() -> Tensor:
        stream, scales, zeros = read()
        centred = unpack(stream, bits, k).float().sub_(zeros.expand_as(scales)[:, groups])
        return centred.mul_(scales[:, groups])

    if not torch.equal(ordered, in_order):
        reason = "groups of uneven size"
    elif group_size < k and group_size % 16:
        reason = f"groups of {group_size}, which is no multiple of 16"
    else:
        is_whole_row = group_size > k or group_size % 16 != 0
        return Entry(file, shape, read_packed, Kind(bits, None if is_whole_row else group_size))
    nbytes = packed_bytes(shape, bits) + packed_bytes((n, last + 1), 16 + bits)
    return Entry(file, shape, read_floats, expansion=Expansion(reason, nbytes))


def as_stream(words: Tensor) -> Tensor:
    """The bytes of each row of 32-bit words."""
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def unpack(stream: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row."""
    return unpack_codes(stream[:, : -(-count * bits // 8)], bits, count)
