"""Joining, splitting and reordering entries without reading them. Codes stay packed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bitlathe._backends.widening import even_table, widen, widened_info
from bitlathe._conversion.entry import Entry, Expansion, Kind, Packed
from bitlathe._conversion.narrowing import narrow
from bitlathe_core.errors import CheckpointError
from bitlathe_core.format import StoredWeight, dequantize, pack_codes, unpack_codes


def as_floats(entry: Entry, reason: str) -> Entry:
    if (kind := entry.kind) is None:
        return entry

    def read() -> Tensor:
        packed = entry.read()
        rows = StoredWeight(*(part.flatten(0, -2) for part in packed.stored))
        values = dequantize(rows, kind.info(entry.shape, rows.scales)).view(entry.shape)
        if packed.perm is None:
            return values
        return values.scatter(-1, packed.perm.long().unsqueeze(-2).expand_as(values), values)

    return replace(entry, read=read, kind=None, expansion=Expansion(reason, entry.nbytes))


def computed(
    entry: Entry, function: Callable[[Tensor], Tensor], shape: Sequence[int] | None = None
) -> Entry:
    """A function of an entry's float values. `shape` is the result's, if that is another."""
    floats = as_floats(entry, "the model holds it in another form")
    shape = tuple(shape or entry.shape)
    return replace(floats, shape=shape, read=lambda: function(floats.read().float()).reshape(shape))


def scaled(name: str, entry: Entry, factors: Entry) -> Entry:
    """A matrix times one number, or experts times one each."""
    if len(entry.shape) < 2 or not factors.is_plain_float:
        raise CheckpointError(f"{factors.file}: {name} must be floats that scale a matrix")
    if math.prod(factors.shape) != (count := math.prod(entry.shape[:-2])):
        raise CheckpointError(f"{factors.file}: {name} must hold {count} numbers")
    if entry.kind and entry.kind.encoding.block_groups:
        entry = _widened(entry, _in_format_1(entry))

    def read() -> Packed | Tensor:
        values, each = entry.read(), factors.read().float().view(*entry.shape[:-2], 1, 1)
        if entry.kind is None:
            return torch.mul(values, each)
        codes, scales, offsets = values.stored
        stored = StoredWeight(codes, *narrow(scales * each, offsets * each))
        return Packed(stored, values.perm, values.error)

    return replace(entry, read=read)


def select(entry: Entry, index: Tensor, dim: int) -> Entry:
    """Some of an entry's outputs, which `dim` counts, in any order."""

    def read() -> Packed | Tensor:
        values = entry.read()
        if entry.kind is None:
            return torch.index_select(values, dim, index)
        stored = StoredWeight(*(part.index_select(dim, index) for part in values.stored))
        return Packed(stored, values.perm, values.error)

    shape = (*entry.shape[:dim], len(index), *entry.shape[dim + 1 :])
    cost = entry.expansion
    cost = cost and cost._replace(nbytes=cost.nbytes * len(index) // entry.shape[dim])
    return replace(entry, shape=shape, read=read, expansion=cost)


def split(name: str, entry: Entry, sizes: Sequence[int]) -> list[Entry]:
    check_size(name, entry, 0, sum(sizes))
    return [select(entry, rows, 0) for rows in torch.arange(sum(sizes)).split(list(sizes))]


def reorder_inputs(entry: Entry, index: Tensor) -> Entry:
    """Input j of the matrix becomes what input `index[j]` was. The entry must have no `perm`."""
    if entry.kind is None:
        return replace(entry, read=lambda: entry.read()[:, index])
    (bits, size, encoding), k = entry.kind, len(index)
    groups = index.view(-1, size) // size if size and k % size == 0 else None

    def read() -> Packed:
        packed = entry.read()
        if groups is None or encoding.block_groups or not (groups == groups[:, :1]).all():
            return Packed(packed.stored, index.argsort().int(), packed.error)
        codes, *factors = packed.stored  # whole groups move, so no kernel need gather its inputs
        codes = pack_codes(unpack_codes(codes, bits, k)[:, index], bits)
        stored = StoredWeight(codes, *(it[:, groups[:, 0]] if it.numel() else it for it in factors))
        return Packed(stored, None, packed.error)

    return replace(entry, read=read)


def check_size(name: str, entry: Entry, dim: int, size: int) -> None:
    if entry.shape[dim : dim + 1] != (size,):
        raise CheckpointError(
            f"{entry.file}: {name} has shape {list(entry.shape)}, but the model's has {size} in "
            f"dimension {dim}"
        )


def stack(name: str, parts: Sequence[Entry]) -> Entry:
    """As experts."""

    def one(part: Entry) -> Entry:
        def read() -> Packed | Tensor:
            values = part.read()
            if part.kind is None:
                return torch.unsqueeze(values, 0)
            perm = None if values.perm is None else values.perm[None]
            return Packed(StoredWeight(*(each[None] for each in values.stored)), perm, values.error)

        return replace(part, shape=(1, *part.shape), read=read, outputs_first=True)

    return concatenate(name, [one(part) for part in parts], 0)


def concatenate(name: str, parts: Sequence[Entry], dim: int) -> Entry:
    """Along experts or outputs. Parts of several kinds are widened to one that holds them all."""
    first = parts[0]
    for part in parts:
        others = [(*each.shape[:dim], *each.shape[dim + 1 :]) for each in (first, part)]
        if others[0] != others[1] or len(part.shape) <= dim + bool(part.kind):
            raise CheckpointError(
                f"{part.file}: the parts of {name} must have shapes that can be joined, got "
                f"{list(first.shape)} and {list(part.shape)}"
            )
    alike = _of_one_kind(parts)
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        dtypes = {tensor.dtype for tensor in tensors}
        dtype = functools.reduce(torch.promote_types, dtypes)
        return torch.cat([tensor.to(dtype) for tensor in tensors], dim)

    def read() -> Packed | Tensor:
        values = [part.read() for part in alike]
        if alike[0].kind is None:
            return joined(values)
        stored = StoredWeight(*map(joined, zip(*(value.stored for value in values), strict=True)))
        error = max(value.error for value in values)
        if all(value.perm is None for value in values):
            return Packed(stored, None, error)
        plain = torch.arange(shape[-1], dtype=torch.int32).expand(*first.shape[:-2], -1)
        perms = [plain if value.perm is None else value.perm for value in values]
        if dim < len(shape) - 2:
            return Packed(stored, torch.cat(perms), error)
        if not all(torch.equal(perm, perms[0]) for perm in perms):
            raise ValueError(f"the parts of {name} order their inputs differently")
        return Packed(stored, perms[0], error)

    reasons = [part.expansion.reason for part in alike if part.expansion]
    cost = Expansion(reasons[0], sum(part.nbytes for part in parts)) if reasons else None
    is_float = all(part.is_float for part in parts)
    return replace(alike[0], shape=shape, read=read, is_float=is_float, expansion=cost)


def _of_one_kind(parts: Sequence[Entry]) -> Sequence[Entry]:
    kinds = [_in_format_1(part) for part in parts if part.kind]
    if len({part.kind for part in parts}) == 1:
        return parts
    if len(kinds) < len(parts):
        return [as_floats(part, "fused with a float one") for part in parts]
    sizes = [kind.group_size for kind in kinds if kind.group_size]
    wide = Kind(max(kind.bits for kind in kinds), math.gcd(*sizes) or None)
    return [part if part.kind == wide else _widened(part, wide) for part in parts]


def _in_format_1(entry: Entry) -> Kind:
    assert entry.kind
    return Kind(widened_info(entry.kind.info(entry.shape)).bits, entry.kind.group_size)


def _widened(entry: Entry, wide: Kind) -> Entry:
    """The same values in format 1, in more bits and smaller groups."""
    kind, (bits, size, _), k = entry.kind, _in_format_1(entry), entry.shape[-1]
    assert kind
    error = even_table(table).error if (table := kind.encoding.table) else 0

    def read() -> Packed:
        packed = entry.read()
        info = kind.info(entry.shape, packed.stored.scales)
        codes, *factors = widen(packed.stored, info)
        if factors[0].dtype != info.scale_dtype:
            factors = [*narrow(*factors)]
        values = unpack_codes(codes.flatten(0, -2), bits, k)
        codes = pack_codes(values, wide.bits).view(*codes.shape[:-1], -1)
        groups = torch.arange(0, k, wide.group_size or k) // (size or k)
        stored = StoredWeight(codes, *(factor[..., groups] for factor in factors))
        return Packed(stored, packed.perm, max(packed.error, error))

    cost = Expansion("fused with one of another width or group size", entry.nbytes)
    return replace(entry, read=read, kind=wide, expansion=cost)
