"""The tensors of some safetensors files, from which a reader takes those of its format.

A file is a u64 length, that much JSON, and the data. The safetensors package either maps a file or
reads whole tensors at 1 GB/s, and opens only UTF-8 paths, so the table is read here.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe._checkpoint.files import MAX_INDEX_BYTES, OpenFile
from bitlathe._conversion.entry import Entry
from bitlathe_core.errors import CheckpointError

FLOATS = ("F16", "BF16", "F32", "F64")
INTEGERS = ("I32", "I64", "I16", "I8")
DTYPES: dict[str, torch.dtype] = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{"BF16": torch.bfloat16, "BOOL": torch.bool, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    "F8_E8M0": torch.float8_e8m0fnu,
}
_OF_ACTIVATIONS = re.compile(
    r"\.(input|output|[qkv]|kv)_(scale|zero_point|global_scale|scale_ub)$|[._]activation_scale$"
)


class Stored(NamedTuple):
    data: OpenFile
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int

    @property
    def file(self) -> Path:
        return self.data.path

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def read(self, rows: range | None = None, *, scratch: bool = False) -> Tensor:
        start, shape, dtype = self.start, self.shape, DTYPES[self.dtype]
        if rows is not None and shape and rows.stop <= shape[0]:
            start += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape = len(rows), *shape[1:]
        return self.data.tensor(start, shape, dtype, scratch=scratch)

    def contradiction(self, expected: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file}: {self.name} is {self.dtype} of shape {list(self.shape)}, "
            f"but must be {expected}"
        )


def _table(file: OpenFile) -> list[Stored]:
    length = int.from_bytes(file.read(0, 8), "little")
    if length > MAX_INDEX_BYTES:
        raise file.damaged(f"its header would have {length:,} bytes")
    tensors, end = [], 0
    try:
        table = json.loads(file.read(8, length))
        table.pop("__metadata__", None)
        for name, row in sorted(table.items(), key=lambda pair: pair[1]["data_offsets"]):
            shape, start = tuple(row["shape"]), end
            if len(shape) > 64 or not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError(f"{name} has a bad shape")
            end += math.prod(shape) * DTYPES[row["dtype"]].itemsize
            if row["data_offsets"] != [start, end]:
                raise ValueError(f"{name} is not where its shape and its neighbours put it")
            tensors.append(Stored(file, name, row["dtype"], shape, 8 + length + start))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise file.damaged(f"{type(error).__name__} in its header: {error}") from error
    if 8 + length + end != file.size:
        raise file.damaged(f"it has {file.size:,} bytes, and needs {8 + length + end:,}")
    return tensors


class Tensors:
    def __init__(self, files: Sequence[OpenFile]) -> None:
        self.location = files[0].path.parent if files[1:] else files[0].path
        self.left: dict[str, Stored] = {}
        """Those that no reader has taken."""
        for file in files:
            for stored in _table(file):
                if (other := self.left.setdefault(stored.name, stored)) is not stored:
                    raise CheckpointError(f"{stored.name} is in both {other.file} and {file.path}")

    def layers(self, suffix: str) -> list[str]:
        """The names, less the suffix, that end in it."""
        return [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]

    def take(
        self, name: str, dtypes: Collection[str], *shape: int | None, empty: bool = False
    ) -> Stored:
        """Removes a tensor. In `shape`, if it is given, None is any size but 0."""
        if name not in self.left:
            raise CheckpointError(f"{self.location} lacks the tensor {name}")
        stored = self.left.pop(name)
        if stored.dtype not in dtypes:
            raise stored.contradiction(" or ".join(dtypes))
        pairs = zip(shape, stored.shape, strict=False)
        fits = len(shape) == len(stored.shape) and all(want in (None, got) for want, got in pairs)
        if shape and not fits:
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise stored.contradiction(f"of shape [{sizes}]")
        if 0 in stored.shape and not empty:
            raise stored.contradiction("not empty")
        return stored

    def scalar(self, name: str) -> Callable[[], Tensor]:
        """Removes a tensor of one float, and gives its reader."""
        stored = self.take(name, FLOATS)
        if math.prod(stored.shape) != 1:
            raise stored.contradiction("a single number")
        return stored.read

    def drop_activation_scales(self) -> None:
        """Activations and the cache stay floats here."""
        for name in [name for name in self.left if _OF_ACTIVATIONS.search(name)]:
            del self.left[name]

    def with_rest(self, taken: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
        """A reader's entries, and the tensors that it left, as they are."""
        entries = dict(taken)
        for name, stored in self.left.items():
            if name in entries:
                raise CheckpointError(f"{stored.file} has {name} both as floats and quantized")
            entries[name] = Entry(
                stored.file, stored.shape, stored.read, None, stored.dtype in FLOATS
            )
        return entries
