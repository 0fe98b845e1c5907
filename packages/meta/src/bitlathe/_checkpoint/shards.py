"""Cutting one rank's part out of a weight in the stored format, with no value changed."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.nn._state import Header
from bitlathe_core.format import StoredWeight, join_levels, pack_codes, split_levels, unpack_codes


class Shard(NamedTuple):
    """The outputs (dim 0) or inputs (dim 1) of an [N, K] weight from `start` to `stop`."""

    dim: int
    start: int
    stop: int


def shard_header(name: str, header: Header, shard: Shard) -> Header:
    size = shard.stop - shard.start
    if shard.dim == 0:
        return header._replace(n=size)
    if not 0 < header.group_size < header.k or not size:
        return header._replace(k=size)
    # A shard that starts inside a group gets smaller groups, several of which repeat one scale.
    group_size = math.gcd(header.group_size, shard.start)
    if group_size % 16:
        raise ValueError(
            f"{name}: a row-wise shard must start at a multiple of 16 inputs, and one of these "
            f"{header.k} starts at {shard.start}; use another number of ranks, or group_size=None"
        )
    # Likewise the blocks of two-level scales.
    block = header.encoding.block_groups * header.group_size
    encoding = header.encoding._replace(
        block_groups=block and math.gcd(block, shard.start) // group_size
    )
    return header._replace(k=size, group_size=group_size, encoding=encoding)


def cut(
    name: str, header: Header, stored: StoredWeight, perm: Tensor | None, shard: Shard
) -> StoredWeight:
    """The tensors for `shard_header`. Values outside the shard are not touched."""
    info = header.info(stored.scales)
    for key, tensor, (_, width) in zip(stored._fields, stored, info.stored_rows, strict=True):
        if tensor.shape != (info.n, width):
            raise ValueError(
                f"{name}.{key} must have shape [{info.n}, {width}], got {list(tensor.shape)}"
            )
    dim, start, stop = shard
    if dim == 0:
        return StoredWeight(*(tensor[start:stop] for tensor in stored))
    if perm is not None:
        raise ValueError(f"{name} has its inputs permuted, so it can be sharded only column-wise")
    first = start - start % 8  # every eighth code starts a byte
    packed = stored.codes[:, first * info.bits // 8 : -(-stop * info.bits // 8)]
    if start % 8 or stop % 8:
        unpacked = unpack_codes(packed, info.bits, stop - first)
        packed = pack_codes(unpacked[:, start - first :], info.bits)
    own = shard_header(name, header, shard).info()

    def factors(values: Tensor) -> Tensor:
        def every(whole: int, step: int) -> Tensor:
            return torch.arange(start, stop, step, device=values.device) // whole

        if not values.shape[1]:
            return values
        groups = every(info.group_length, own.group_length)
        if not info.blocks:
            return values[:, groups]
        multiples, shared = split_levels(values, info)
        blocks = every(*(it.group_length * it.encoding.block_groups for it in (info, own)))
        return join_levels(multiples[:, groups], shared[:, blocks])

    return StoredWeight(packed, factors(stored.scales), factors(stored.offsets))
