"""The tensors of some safetensors files, from which a reader takes those of its format."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from bitlathe._checkpoint.reading import opened
from bitlathe._formats.entry import Entry
from bitlathe_core.errors import CheckpointError

FLOATS = ("F16", "BF16", "F32", "F64")
INTEGERS = ("I32", "I64", "I16", "I8")


class Stored(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        """The tensor, which maps its file for as long as it lives."""
        with opened(self.file) as file:
            tensor: Tensor = file.get_tensor(self.name)
            return tensor

    def contradiction(self, expected: str) -> CheckpointError:
        return CheckpointError(
            f"{self.file}: {self.name} is {self.dtype} of shape {list(self.shape)}, "
            f"but must be {expected}"
        )


class Tensors:
    def __init__(self, files: Sequence[Path]) -> None:
        self.location = files[0] if len(files) == 1 else files[0].parent
        self.left: dict[str, Stored] = {}
        """Those that no reader has taken."""
        for path in files:
            with opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if name in self.left:
                        other = self.left[name].file
                        raise CheckpointError(f"{name} is in both {other} and {path}")
                    part = file.get_slice(name)
                    self.left[name] = Stored(path, name, part.get_dtype(), tuple(part.get_shape()))

    def layers(self, suffix: str) -> list[str]:
        """The names, less the suffix, that end in it."""
        return [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]

    def take(self, name: str, dtypes: Collection[str], *shape: int | None) -> Stored:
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
        if 0 in stored.shape:
            raise stored.contradiction("not empty")
        return stored

    def rest(self) -> dict[str, Entry]:
        """What is left, as it is."""
        return {
            name: Entry(stored.file, stored.shape, stored.read, is_float=stored.dtype in FLOATS)
            for name, stored in self.left.items()
        }
