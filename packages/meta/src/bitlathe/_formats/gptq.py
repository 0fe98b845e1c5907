"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it.

qweight  [K * bits / 32, N]       each column is a bit stream
qzeros   [groups, N * bits / 32]  each row is a bit stream; version 1 stores `zero - 1`
scales   [groups, N]
g_idx    [K], optional            the group of each input
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from bitlathe._conversion.entry import Entry
from bitlathe._conversion.settings import Settings
from bitlathe._formats.affine import Values, affine, as_stream, unpack
from bitlathe._formats.tensors import FLOATS, INTEGERS, Stored, Tensors

# Tools disagree on how to pack 5, 6 and 7 bits.
_WIDTHS = (2, 3, 4, 8)
_SUBTRACTED = {2: [0x55555555], 4: [0x11111111], 8: [0x01010101]}
"""GPTQModel writes version 1 by subtracting from whole words, so a 0 borrows from its neighbour."""
_SUBTRACTED_BEFORE_6_1 = {3: [0x24924924, 0x92492492, 0x49249249]}
"""From each three words. These are not a 1 in each field, so even symmetric files differ."""


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    usual = "marlin" if settings.get("is_marlin_format") else "gptq"
    version = settings.word("checkpoint_format", "format", among=("gptq", "gptq_v2"), default=usual)
    if rotation := settings.get("rotation"):
        settings.refuse("rotation", rotation, "weights that need none")
    widths, sizes = named_kinds(settings)
    shift, contradicting = int(version == "gptq"), []
    is_symmetric, subtracted = settings.get("sym") is True, _subtracted(settings) if shift else {}
    for layer in tensors.layers(".qweight"):
        entry, is_mislabelled = _weight(
            tensors, layer, widths, sizes, shift, is_symmetric, subtracted
        )
        contradicting += [layer] * is_mislabelled
        yield f"{layer}.weight", entry
    if contradicting:
        warnings.warn(
            f"{settings.file} says that the weights are symmetric and of version {2 - shift}, but "
            f"the zero points of {len(contradicting)} layers, such as {contradicting[0]}, are "
            f"those of version {1 + shift}; they are read as symmetric, so another loader may "
            "give other values",
            stacklevel=2,
        )


def _subtracted(settings: Settings) -> dict[int, list[int]]:
    meta = settings.get("meta")
    writers = str(meta.get("quantizer")) if isinstance(meta, dict) else ""
    if not (release := re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})", writers.lower())):
        return {}
    is_old = (int(release[1]), int(release[2])) < (6, 1)
    return _SUBTRACTED | _SUBTRACTED_BEFORE_6_1 if is_old else _SUBTRACTED


def named_kinds(settings: Settings) -> tuple[set[int], set[int]]:
    """Every width and group size in the config, of which a layer's shapes tell its own.

    Each tool matches its per-layer patterns in its own way, so the shapes are the better witness.
    """
    bits = settings.bits("bits", "w_bit", "wbits", among=_WIDTHS)
    size = settings.integer("group_size", "q_group_size", "groupsize", default=-1, least=-1)
    layers = [
        layer
        for key in ("dynamic", "extra_config")
        for layer in settings.section(key).sections().values()
        if layer.integer("bits", default=bits) < 16
    ]
    widths = {layer.bits("bits", among=_WIDTHS, default=bits) for layer in layers}
    sizes = {layer.integer("group_size", default=size, least=-1) for layer in layers}
    return {bits, *widths}, {size, *sizes}


def group_size_of(scales: Stored, k: int, sizes: Collection[int]) -> int:
    """The one of `sizes`, where -1 is a whole row, that gives [groups, N] scales their rows."""
    lengths = {min(size, k) if size > 0 else k for size in sizes}
    fitting = sorted(length for length in lengths if -(-k // length) == scales.shape[0])
    if len(fitting) != 1:
        raise scales.contradiction(
            f"that of {k} inputs in exactly one of the config's group sizes, {sorted(sizes)}"
        )
    return fitting[0]


def _weight(
    tensors: Tensors,
    layer: str,
    widths: set[int],
    sizes: set[int],
    shift: int,
    is_symmetric: bool,
    subtracted: Mapping[int, Sequence[int]],
) -> tuple[Entry, bool]:
    """Also whether all its zero points are the middle code as the other version stores it."""
    scales = tensors.take(f"{layer}.scales", FLOATS, None, None)
    groups, n = scales.shape
    codes = tensors.take(f"{layer}.qweight", ["I32"], None, n)
    zeros = tensors.take(f"{layer}.qzeros", ["I32"], groups, None)
    bits = zeros.shape[1] * 32 // n
    if bits not in widths:
        raise zeros.contradiction(f"that of {n} outputs in the config's bits, {sorted(widths)}")
    k, column_groups = codes.shape[0] * 32 // bits, None
    if f"{layer}.g_idx" in tensors.left:
        column_groups = tensors.take(f"{layer}.g_idx", INTEGERS, k).read()

    def stored_zeros() -> Tensor:
        return unpack(as_stream(zeros.read()), bits, n)

    other = 1 - shift
    is_mislabelled = is_symmetric and bool((stored_zeros() == 2 ** (bits - 1) - other).all())

    def values() -> Values:
        if bits in subtracted and not is_mislabelled:
            words, steps = zeros.read(), torch.tensor(subtracted[bits])
            words = (words + steps[torch.arange(words.shape[1]) % len(steps)]).int()
            points = unpack(as_stream(words), bits, n)
        else:
            points = (stored_zeros() + (other if is_mislabelled else shift)) & (2**bits - 1)
        return Values(as_stream(codes.read().T), scales.read().T, points.T)

    size = group_size_of(scales, k, sizes)
    return affine(codes.file, layer, (n, k), bits, size, values, column_groups), is_mislabelled
