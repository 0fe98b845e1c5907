"""Files that are slow to make, such as compiled kernels, kept on disk between runs."""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from filelock import FileLock

__all__ = ["cache_folder", "cached_file"]


def cache_folder() -> Path:
    """BITLATHE_CACHE, or else `bitlathe` in the user's cache folder. It may not exist."""
    if given := os.environ.get("BITLATHE_CACHE"):
        return Path(given).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "bitlathe"


def cached_file(owner: str, name: str, key: str, make: Callable[[Path], object]) -> Path:
    """Returns the file for `key`. If that is missing or damaged, `make(path)` first writes it.

    `key` is any text that covers all that the file depends on. Of several processes or threads,
    one makes the file and the others wait. If the cache cannot be written, the file goes to a
    temporary folder that lasts as long as the process.
    """
    entry = Path(owner, hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32], name)
    with ExitStack() as stack:
        try:
            file = cache_folder() / entry
            if _is_intact(file):
                return file
            draft = _reserve(file, stack)
        except (OSError, RuntimeError):  # RuntimeError: the user has no home folder
            file = _temporary_folder() / entry
            draft = _reserve(file, stack)
        if not _is_intact(file):
            make(draft)
            _checksum_file(file).write_bytes(_checksum(draft))
            draft.replace(file)  # A process that has the old file open keeps it.
        return file


def _reserve(file: Path, stack: ExitStack) -> Path:
    """Locks the entry until the stack closes, and returns a path beside it to write to."""
    file.parent.mkdir(parents=True, exist_ok=True)
    stack.enter_context(FileLock(file.with_name(file.name + ".lock")))
    return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=file.parent)), file.name)


def _is_intact(file: Path) -> bool:
    try:
        return _checksum_file(file).read_bytes() == _checksum(file)
    except OSError:
        return False


def _checksum_file(file: Path) -> Path:
    return file.with_name(file.name + ".sha256")


def _checksum(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="bitlathe-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
