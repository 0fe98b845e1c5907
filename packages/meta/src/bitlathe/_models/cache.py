"""The models that the commands have quantized, kept under BITLATHE_CACHE for their next start.

An entry is a folder as `save` writes it, which is whole once it has its config. Whatever goes wrong
here costs only the time to quantize again.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from bitlathe._base.memory import size_text
from bitlathe._base.sizes import parse_size
from bitlathe._base.version import VERSION
from bitlathe._checkpoint.files import CONFIG
from bitlathe._formats.opening import open_checkpoint
from bitlathe._models.loading import fill
from bitlathe._models.saving import write_model
from bitlathe._models.sources import ModelSource
from bitlathe.nn._slots import model_bytes
from bitlathe_core.cache import cache_folder
from bitlathe_core.errors import CheckpointError

_LIMIT, _DEFAULT_LIMIT = "BITLATHE_CACHE_LIMIT", "20GB"
_SPARE_BYTES = 10**9
"""That stay free on the disk."""
_SHARD_BYTES = 250 * 10**6
"""Writing takes as much memory."""
_PATIENCE = 1800
"""Seconds to wait for another process that is quantizing the same model."""


class Entry:
    """That of a float model with its settings. `note` is told what happens to it."""

    def __init__(
        self, source: ModelSource, device: torch.device, note: Callable[[str], None]
    ) -> None:
        self._source, self._device, self._note = source, device, note
        given = os.environ.get(_LIMIT) or _DEFAULT_LIMIT
        self._limit = 0 if given.strip().lower() in ("0", "none") else parse_size(_LIMIT, given)
        self._key = self._make_key()
        self._folder: Path | None = None
        with suppress(RuntimeError):  # the user has no home folder
            self._folder = cache_folder() / "quantized" / self._key if self._limit else None

    @property
    def exists(self) -> bool:
        return self._folder is not None and os.path.isfile(self._folder / CONFIG)  # noqa: PTH113

    def load(self, dtype: torch.dtype | None) -> Any:
        """The quantized model, from here if it can be."""
        if (folder := self._folder) is None:
            return self._source.load(self._device, dtype)
        if (model := self._read(folder, dtype)) is not None:
            return model
        with ExitStack() as held:
            try:
                self._lock(folder, held)
            except OSError as error:
                self._note(f"the quantized model will not be kept: {error}")
                return self._source.load(self._device, dtype)
            if (model := self._read(folder, dtype)) is not None:
                return model
            model = self._source.load(self._device, None)
            try:
                self._write(folder, model)
            except OSError as error:
                self._note(f"the quantized model was not kept: {error}")
        return model if dtype is None else model.to(dtype)

    def _make_key(self) -> str:
        """The Hub's cache links to files that are named by their contents."""
        facts: list[object] = [VERSION, metadata.version("transformers"), self._device.type]
        facts += [self._source.checkpoint.config, self._source.checkpoint.generation]
        facts += [vars(self._source.settings) | {"exact": None}]
        for path in self._source.files():
            status = path.stat()
            facts += [path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def _lock(self, folder: Path, held: ExitStack) -> None:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # a model may be private
        lock = _lock_of(folder)
        try:
            held.enter_context(lock.acquire(blocking=False))
        except Timeout:
            self._note(f"waiting for another process that is quantizing {self._source.name}...")
            held.enter_context(lock.acquire(_PATIENCE))

    def _read(self, folder: Path, dtype: torch.dtype | None) -> Any:
        if not self.exists:
            return None
        source = self._source
        try:
            checkpoint = open_checkpoint(folder, None, None)
            model = fill(
                source.command, checkpoint, None, self._device, dtype, source.settings.exact
            )[0]
        except (CheckpointError, OSError):  # it is damaged, or has just made room for another
            return None
        with suppress(OSError):
            os.utime(folder)
        self._note(f"using the quantized copy in {folder}")
        model.name_or_path = model.config.name_or_path = str(source.checkpoint.origin)
        return model

    def _write(self, folder: Path, model: Any) -> None:
        if self._make_key() != self._key:
            raise OSError(f"{self._source.name} changed while it was being quantized")
        if (size := model_bytes(model)) > self._limit:
            raise OSError(f"it has {size_text(size)}, and {_LIMIT} is {size_text(self._limit)}")
        shutil.rmtree(folder, ignore_errors=True)
        _make_room(folder.parent, self._limit - size)
        if (free := shutil.disk_usage(folder.parent).free) < size + _SPARE_BYTES:
            raise OSError(f"the disk of {folder.parent} has only {size_text(free)} free")
        origin, model.name_or_path = model.name_or_path, ""  # so that no tokenizer is copied
        try:
            write_model(model, folder, None, _SHARD_BYTES, None, keep_tokenizer=False)
        finally:
            model.name_or_path = origin
        _make_room(folder.parent, self._limit)  # others may have been written meanwhile
        self._note(f"kept the quantized model for the next start, in {folder}")


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))


def _make_room(root: Path, limit: int) -> None:
    """Removes what killed processes left, and then the entries that were used longest ago."""
    entries, total = [], 0
    for folder in root.iterdir():
        with suppress(OSError):
            if re.fullmatch("[0-9a-f]{32}", folder.name):
                size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                entries.append(
                    ((folder / CONFIG).exists(), folder.stat().st_mtime_ns, size, folder)
                )
                total += size
    for is_whole, _, size, folder in sorted(entries):
        if total > limit or not is_whole:
            with suppress(OSError), _lock_of(folder).acquire(blocking=False):
                if is_whole or not (folder / CONFIG).exists():
                    (folder / CONFIG).unlink(missing_ok=True)
                    shutil.rmtree(folder)
                    total -= size
