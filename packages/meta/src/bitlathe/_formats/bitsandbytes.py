"""bitsandbytes' NF4, FP4 and int8, as transformers saves them.

weight                     the flattened matrix, two codes in a byte, the first in the high half
weight.quant_map           the value of each code
weight.absmax              a scale for each block, which may run on into the next row
weight.nested_*            under double quantization, the same again for the scales
weight.quant_state.*       JSON: the shape, the sizes of the blocks, and the scales' mean
weight, SCB                or else int8 [N, K], and each row's largest magnitude
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bitlathe._conversion.entry import Entry, Expansion, Kind, Packed
from bitlathe._conversion.narrowing import narrow_exactly
from bitlathe._conversion.settings import Settings
from bitlathe._formats.affine import Values, affine
from bitlathe._formats.small_floats import look_up, rounded
from bitlathe._formats.tensors import FLOATS, Stored, Tensors
from bitlathe._weight.checks import check_encoding
from bitlathe_core.errors import CheckpointError
from bitlathe_core.format import StoredWeight


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    for kind in ("nf4", "fp4"):
        suffix = f".quant_state.bitsandbytes__{kind}"
        for name in tensors.layers(suffix):
            state = _state(tensors.take(name + suffix, ["U8"], None))
            yield name, _four_bits(tensors, name, kind.upper(), state)
    for layer in tensors.layers(".SCB"):
        yield f"{layer}.weight", _int8(tensors, layer)


def _state(stored: Stored) -> Settings:
    try:
        return Settings(stored.file, {**json.loads(stored.read().numpy().tobytes())})
    except (ValueError, TypeError, RecursionError):
        raise stored.contradiction("a JSON object") from None


def _four_bits(tensors: Tensors, name: str, kind: str, state: Settings) -> Entry:
    (n, k), block = state.integers("shape", 2), state.integer("blocksize")
    # FSDP needs the bytes to look like floats.
    codes = tensors.take(name, ["U8", "I8", *FLOATS], None, None)
    if codes.nbytes != -(-n * k // 2):
        raise codes.contradiction(f"the {n} by {k} codes of 4 bits that its quant_state says")
    table = tensors.take(f"{name}.quant_map", FLOATS, 16)
    scales, scale_bytes = _scales(tensors, name, state, -(-n * k // block))
    cost, size = Expansion(kind, codes.nbytes + scale_bytes), math.gcd(block, k)

    def nibbles() -> Tensor:
        pairs = codes.read().view(-1).view(torch.uint8)
        return torch.stack([pairs >> 4, pairs & 15], -1).flatten()[: n * k].view(n, k)

    def values() -> Tensor:
        factors = scales()[torch.arange(n * k) // block].view(n, k)
        return look_up(table.read().float(), nibbles()) * factors

    def packed() -> Packed:
        pairs = codes.read().view(-1).view(torch.uint8).view(n, -1)
        factors = scales()[torch.arange(0, n * k, size) // block].view(n, -1)
        return Packed(
            StoredWeight(pairs << 4 | pairs >> 4, *narrow_exactly(factors, factors[:, :0]))
        )

    if size % 16:
        return rounded(codes.file, name, (n, k), values, cost)
    try:
        encoding = check_encoding(name, 4, table.read().float().tolist(), 0, 0)
    except ValueError as error:
        raise CheckpointError(f"{table.file}: {error}") from error
    return Entry(codes.file, (n, k), packed, Kind(4, size, encoding))


def _scales(
    tensors: Tensors, name: str, state: Settings, count: int
) -> tuple[Callable[[], Tensor], int]:
    """A reader of each block's scale, and their size in the file."""
    if state.get("nested_blocksize") is None:
        plain = tensors.take(f"{name}.absmax", FLOATS, count)
        return lambda: plain.read().float(), plain.nbytes
    block, mean = state.integer("nested_blocksize"), state.get("nested_offset")
    if type(mean) not in (int, float):
        state.refuse("nested_offset", mean, "a number")
    codes = tensors.take(f"{name}.absmax", ["U8"], count)
    table = tensors.take(f"{name}.nested_quant_map", FLOATS, 256)
    factors = tensors.take(f"{name}.nested_absmax", FLOATS, -(-count // block))

    def scales() -> Tensor:
        each = factors.read().float()[torch.arange(count) // block]
        return look_up(table.read().float(), codes.read()) * each + float(mean)

    return scales, codes.nbytes + factors.nbytes


def _int8(tensors: Tensors, layer: str) -> Entry:
    codes = tensors.take(f"{layer}.weight", ["I8"], None, None)
    n, k = codes.shape
    largest = tensors.take(f"{layer}.SCB", FLOATS, n)
    order = tensors.left.pop(f"{layer}.weight_format", None)
    if order is not None and order.read().any():
        raise order.contradiction("0, for rows; load and save it with a newer bitsandbytes")

    def values() -> Values:
        stream = codes.read().view(torch.uint8) ^ 128
        return Values(stream, largest.read().float()[:, None] / 127, torch.tensor(128))

    return affine(codes.file, layer, (n, k), 8, k, values)
