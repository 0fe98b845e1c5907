"""A file's metadata and its table of tensors.

"GGUF", u32 version, u64 tensors, u64 keys
each key:     string, u32 type, value       a string is a u64 length and UTF-8
each tensor:  string, u32 dimensions, u64 sizes (inputs first), u32 type, u64 offset
padding to general.alignment, and then the tensors' data
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES

from bitlathe._checkpoint.files import OpenFile
from bitlathe_core.errors import CheckpointError

_LENGTH = struct.Struct("<Q")
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
# The largest models have a few thousand tensors, and 20 MB of vocabulary in a million items.
_MAX_ENTRIES, _MAX_ITEMS, _MAX_BYTES = 2**16, 2**23, 2**28


class Type(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


# Some releases of the gguf package lack these, and forks of llama.cpp give them other meanings.
_RECENT = {
    40: Type("NVFP4", 64, 36),
    41: Type("Q1_0", 128, 18),
    42: Type("Q2_0", 64, 18),
    43: Type("F8_E4M3", 1, 1),
}
_TYPES = {kind.value: Type(kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()} | _RECENT


class Stored(NamedTuple):
    data: OpenFile
    name: str
    type: Type
    shape: tuple[int, ...]
    """In torch's order, with the inputs last."""
    start: int
    nbytes: int

    @property
    def file(self) -> Path:
        return self.data.path


class Strings:
    """An array of strings, left as its bytes: a vocabulary would take tens of megabytes."""

    def __init__(self, data: bytearray, count: int) -> None:
        self.data, self.count = data, count

    def __iter__(self) -> Iterator[str]:
        at, data = 0, self.data
        for _ in range(self.count):
            start = at + 8
            at = start + _LENGTH.unpack_from(data, at)[0]
            yield data[start:at].decode(errors="replace")


class _Cursor:
    """Reads on from the start of a file, and believes no count."""

    def __init__(self, file: OpenFile) -> None:
        self.file, self.data, self.at, self.items = file, bytearray(), 0, 0

    def _reach(self, end: int) -> None:
        if end > _MAX_BYTES:
            raise ValueError(f"its header would be over the limit of {_MAX_BYTES:,} bytes")
        if end > (have := len(self.data)):
            self.data += self.file.read(have, max(end, min(have + 2**20, self.file.size)) - have)

    def take(self, count: int) -> bytearray:
        self.at += count
        self._reach(self.at)
        return self.data[self.at - count : self.at]

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack("<" + codes, self.take(struct.calcsize("<" + codes)))

    def string(self) -> str:
        return self.take(*self.numbers("Q")).decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        kind, count = self.numbers("IQ") if kind == _ARRAY else (kind, 0)
        self.items += count
        if self.items > _MAX_ITEMS:
            raise ValueError(f"its arrays have more items than the limit of {_MAX_ITEMS:,}")
        if kind in _NUMBERS:
            return list(self.numbers(f"{count}{_NUMBERS[kind]}"))
        if kind != _STRING:
            raise ValueError(f"it has a value of type {kind}")
        end, data = self.at, self.data
        for _ in range(count):
            if end + 8 > len(data):
                self._reach(end + 8)
            end += 8 + _LENGTH.unpack_from(data, end)[0]
        return Strings(self.take(end - self.at), count)

    def tensor(self) -> Stored:
        name, (dimensions,) = self.string(), self.numbers("I")
        if not 1 <= dimensions <= 4:
            raise ValueError(f"{name} has {dimensions} dimensions")
        *sizes, kind, offset = self.numbers(f"{dimensions}QIQ")
        if kind not in _TYPES:
            raise ValueError(f"{name} has the unknown type {kind}; choose a file of another type")
        _, block, block_bytes = _TYPES[kind]
        if min(sizes) < 1 or max(sizes) >= 2**31 or sizes[0] % block:
            raise ValueError(f"{name} has the shape {sizes[::-1]}")
        shape, nbytes = tuple(sizes[::-1]), math.prod(sizes) // block * block_bytes
        return Stored(self.file, name, _TYPES[kind], shape, offset, nbytes)


def read_header(file: OpenFile) -> tuple[dict[str, Any], list[Stored]]:
    """Arrays are `Strings`, or lists of numbers."""
    cursor, path = _Cursor(file), file.path
    try:
        magic, version, count, keys = cursor.numbers("4sIQQ")
        if magic != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if version not in (2, 3):
            raise ValueError(f"it has version {version}" if version % 2**16 else "it is big-endian")
        if max(count, keys) > _MAX_ENTRIES:
            raise ValueError(f"its header claims {keys:,} keys and {count:,} tensors")
        metadata = {cursor.string(): cursor.value() for _ in range(keys)}
        tensors = [cursor.tensor() for _ in range(count)]
        alignment = metadata.get("general.alignment", 32)
        if len(metadata) != keys or type(alignment) is not int or alignment < 1:
            raise ValueError("it repeats a key, or has a bad general.alignment")
    except ValueError as error:
        raise CheckpointError(f"{path} is not a GGUF file that can be read: {error}") from error
    data = -(-cursor.at // alignment) * alignment
    for first, second in itertools.pairwise(sorted(tensors, key=lambda tensor: tensor.start)):
        gap = second.start - first.start - first.nbytes
        if first.type in _RECENT.values() and not 0 <= gap < alignment:
            raise CheckpointError(
                f"{path}: {first.name} does not have the size of llama.cpp's {first.type.name}, so "
                "it is damaged, or of a fork's own type; choose a file of another type"
            )
        if gap < 0:
            raise file.damaged(f"{first.name} overlaps {second.name}")
    for tensor in tensors:
        if tensor.start % alignment or data + tensor.start + tensor.nbytes > file.size:
            raise file.damaged(f"{tensor.name} is not aligned, or ends after the file does")
    return metadata, [tensor._replace(start=data + tensor.start) for tensor in tensors]
