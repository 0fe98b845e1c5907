"""A file's metadata and its table of tensors, read with the `gguf` package."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

from bitlathe._formats.files import check_present
from bitlathe_core.errors import CheckpointError

_LENGTH = struct.Struct("<Q")
_MOST_ENTRIES = 2**16
"""Of keys, and of tensors. The largest models have a few thousand."""


class Stored(NamedTuple):
    file: Path
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, with the inputs last."""
    start: int
    nbytes: int


class Strings:
    """An array of strings, left as its bytes: a vocabulary would take tens of megabytes."""

    def __init__(self, data: bytes, count: int) -> None:
        self.data, self.count = data, count

    def __iter__(self) -> Iterator[str]:
        at = 0
        for _ in range(self.count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(self.data, at)[0]
            yield self.data[start:at].decode(errors="replace")


class _Reader(GGUFReader):
    """GGUFReader believes every count, and makes numpy arrays of each item of a vocabulary.

    That costs seconds and hundreds of megabytes, so this one steps over arrays whole.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + numpy.dtype(dtype).itemsize * int(count)
        if end > len(self.data):
            raise EOFError(f"it has {len(self.data):,} bytes, and its header needs {end:,}")
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        tensors = self.fields["GGUF.tensor_count"].parts[0][0]
        if max(count, tensors) > _MOST_ENTRIES:
            raise ValueError(f"its header claims {count:,} keys and {tensors:,} tensors")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item = GGUFValueType(self._get(orig_offs, numpy.uint32)[0])
        count, start = self._get(orig_offs + 4, numpy.uint64), orig_offs + 12
        if item == GGUFValueType.STRING:
            self._get(start, numpy.uint64, count[0])  # each has a length, so this bounds the loop
            data, end = self.data.data, start
            for _ in range(count[0]):
                end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
            items = self._get(start, numpy.uint8, end - start)
        elif item in self.gguf_scalar_to_np:
            items = self._get(start, self.gguf_scalar_to_np[item], count[0])
        else:
            raise ValueError("it has an array of arrays")
        return 12 + items.nbytes, [count, items], [1], [GGUFValueType.ARRAY, item]

    def _build_tensors(self, start_offs: int, fields: Any) -> None:
        for field in fields:
            *_, sizes, kind, _ = field.parts
            if kind[0] not in GGML_QUANT_SIZES:
                raise ValueError(f"{field.name} has type {kind[0]}; try upgrading the gguf package")
            if not (1 <= len(sizes) <= 4 and sizes.min() > 0 and sizes.max() < 2**31):
                raise ValueError(f"{field.name} has the shape {sizes[:4].tolist()[::-1]}")
        super()._build_tensors(int(start_offs), fields)


def read_header(path: Path) -> tuple[dict[str, Any], list[Stored]]:
    """Holds no file open afterwards. Arrays are `Strings`, or lists of numbers."""
    check_present(path)
    try:
        with numpy.errstate(over="raise"):
            reader = _Reader(path)
    except (EOFError, struct.error, OverflowError, FloatingPointError) as error:
        raise CheckpointError(f"{path} is cut off or damaged ({error}); fetch it again") from error
    except (ValueError, KeyError, OSError) as error:
        raise CheckpointError(f"{path} is not a GGUF file that can be read: {error}") from error
    tensors = [
        Stored(path, t.name, t.tensor_type, tuple(t.shape.tolist()[::-1]), t.data_offset, t.n_bytes)
        for t in reader.tensors
    ]
    for tensor in tensors:
        if (tensor.start - int(reader.data_offset)) % int(reader.alignment):
            raise CheckpointError(f"{path} is damaged: {tensor.name} is not aligned")
    for first, second in itertools.pairwise(sorted(tensors, key=lambda tensor: tensor.start)):
        if first.start + first.nbytes > second.start:
            raise CheckpointError(f"{path} is damaged: {first.name} overlaps {second.name}")
    return {key: _value(field) for key, field in reader.fields.items()}, tensors


def _value(field: Any) -> Any:
    last = field.parts[-1]
    if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
        return Strings(last.tobytes(), int(field.parts[-2][0]))
    if field.types == [GGUFValueType.STRING]:
        return last.tobytes().decode(errors="replace")
    return last.tolist() if field.types[0] == GGUFValueType.ARRAY else last[0].item()
