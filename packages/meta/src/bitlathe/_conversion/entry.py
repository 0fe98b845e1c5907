"""What every reader yields."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlathe._checkpoint.files import METHOD
from bitlathe._checkpoint.location import Folder
from bitlathe._conversion.settings import Settings
from bitlathe.nn._state import Header
from bitlathe_core.format import PLAIN, Encoding, StoredWeight, WeightInfo

FLOAT = "float"


class Packed(NamedTuple):
    """A weight in the stored format."""

    stored: StoredWeight
    perm: Tensor | None = None
    error: float = 0.0
    """Relative to the file's values, as a root mean square, if they had to be rounded again."""


class Kind(NamedTuple):
    bits: int
    group_size: int | None
    encoding: Encoding = PLAIN

    def info(self, shape: Sequence[int], scales: Tensor | None = None) -> WeightInfo:
        """Of each matrix of that shape, with the dtype of those stored scales."""
        header = Header.make(shape, self.bits, self.group_size, False, torch.float32, self.encoding)
        return header.info(scales)


class Expansion(NamedTuple):
    """Why a quantized tensor has to become floats or wider codes, and its size in the file."""

    reason: str
    nbytes: int


@dataclass(frozen=True)
class Entry:
    """A tensor of a checkpoint whose values have not been read."""

    file: Path
    shape: tuple[int, ...]
    """Of the floats that it stands for. A quantized one is [N, K] or [E, N, K]."""
    read: Callable[..., Any]
    """Gives a `Packed` if there is a `kind`, and otherwise a tensor."""
    kind: Kind | None = None
    is_float: bool = True
    expansion: Expansion | None = None
    header: Header | None = None
    """In our own format. Then `shape` is the model's, and `read` may be given a range of rows."""
    outputs_first: bool = False
    """Whether its floats are [N, K] even where the model holds them transposed, as codes are."""

    @property
    def nbytes(self) -> int:
        """About its size in the file."""
        if self.expansion or not self.kind:
            return self.expansion.nbytes if self.expansion else packed_bytes(self.shape, 16)
        return math.prod(self.shape[:-2]) * sum(self.kind.info(self.shape).stored_bytes)

    @property
    def is_plain_float(self) -> bool:
        return self.is_float and not (self.kind or self.expansion)


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint."""

    format: str
    folder: Folder
    location: Path
    """Its file of weights, the folder of several, or its first GGUF file."""
    config_file: Path
    config: dict[str, Any]
    """For the model's library, with nothing about quantization."""
    generation: dict[str, Any] | None
    settings: Settings
    """Those of its quantization, or a GGUF file's metadata."""
    entries: dict[str, Entry]
    """By the names that a float checkpoint of the model has."""
    files: Sequence[str] = ()
    """Those of its weights, in its folder."""

    @property
    def origin(self) -> Path:
        """Where its tokenizer is."""
        return self.location if self.format == "gguf" else self.folder.path

    @property
    def is_ours(self) -> bool:
        return self.format == METHOD

    @property
    def is_float(self) -> bool:
        """Whether it is a float model's own folder, or a GGUF file of floats."""
        return self.format == FLOAT or (self.format == "gguf" and not self.is_quantized)

    @property
    def is_quantized(self) -> bool:
        return any(entry.kind or entry.expansion for entry in self.entries.values())

    def close(self) -> None:
        """Its entries cannot be read afterwards. Windows renames no file that is open."""
        self.folder.close()


def packed_bytes(shape: Sequence[int], bits: int) -> int:
    return math.prod(shape) * bits // 8
