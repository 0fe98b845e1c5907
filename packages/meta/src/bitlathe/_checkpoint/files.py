"""The names of a model's files, and reading one without trusting it."""

from __future__ import annotations

import json
import math
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitlathe_core.errors import CheckpointError

METHOD = "bitlathe"
CONFIG, GENERATION, README = "config.json", "generation_config.json", "README.md"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EXPORT = "bitlathe_export"
"""The entry of config.json that lists our files, in a folder of another tool's format."""
OLD, KEPT = ".bitlathe-old-", "before-bitlathe-"
"""The subfolders to which a save moves the files that it replaces: ours, and the user's."""

MAX_CONFIG_BYTES, MAX_INDEX_BYTES = 16 << 20, 128 << 20


class OpenFile:
    """A file as it was when it was opened: renaming it changes nothing, and writing to it raises.

    It is read and never mapped, since a mapping follows later writes and dies of a truncation.
    """

    def __init__(self, path: Path) -> None:
        if not path.is_file():  # opening a pipe would block
            is_link = path.is_symlink() and not path.exists()
            problem = "is a link to a file that is missing" if is_link else "is missing"
            raise CheckpointError(f"{path} {problem}; fetch it again")
        try:
            self.path, self._file, self._lock = path, path.open("rb"), threading.Lock()
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
        self.close: Callable[[], object] = weakref.finalize(self, self._file.close)
        self._stamp = self._stat()
        self.size = self._stamp[0]
        if not self.size:
            raise CheckpointError(f"{path} is cut off: it is empty; fetch it again")
        if b"version https://git-lfs" in self.read(0, min(40, self.size)):
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")

    def _stat(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def damaged(self, cause: object) -> CheckpointError:
        return CheckpointError(f"{self.path} is cut off or damaged ({cause}); fetch it again")

    def read(self, start: int, count: int) -> bytearray:
        if start + count > self.size:
            raise self.damaged(f"it has {self.size:,} bytes, and needs {start + count:,}")
        self._read_into(start, data := bytearray(count))
        return data

    def tensor(
        self, start: int, shape: tuple[int, ...], dtype: torch.dtype, *, scratch: bool = False
    ) -> Tensor:
        """Freed `scratch` serves the next read. glibc does not reuse torch's aligned blocks."""
        if scratch and (size := math.prod(shape) * dtype.itemsize):
            values = torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)
        else:
            values = torch.empty(shape, dtype=dtype, device="cpu")
        if values.numel():
            self._read_into(start, values.view(-1).view(torch.uint8).numpy(force=True))
        return values

    def _read_into(self, start: int, buffer: Any) -> None:
        with self._lock:
            self._file.seek(start)
            count = self._file.readinto(buffer)
        if count != len(buffer) or self._stat() != self._stamp:
            raise CheckpointError(f"{self.path} was written to while it was being read")


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> Any:
    file = OpenFile(path)
    if file.size > limit:
        raise CheckpointError(f"{path} has {file.size:,} bytes, over the limit of {limit:,}")
    try:
        return json.loads(file.read(0, file.size))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error


def read_object(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    if not isinstance(content := read_json(path, limit), dict):
        raise CheckpointError(f"{path} must hold a JSON object, got a {type(content).__name__}")
    return content


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
