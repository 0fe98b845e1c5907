"""Memory for packed weights, in huge pages where the system has them.

A step streams through every weight, and with pages of 4 KiB it waits a sixth of its time for their
addresses. Most weights are smaller than two huge pages, so they lie end to end in shared slabs.
"""

from __future__ import annotations

import mmap
import sys
import threading
import weakref
from contextlib import suppress

import torch

_SLAB_BYTES = 64 << 20
_LEAST_BYTES = 32 * mmap.PAGESIZE
"""Each weight takes whole pages, which would waste too much of a smaller one."""


class _Slabs:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._slab: mmap.mmap | None = None
        self._used = 0

    def take(self, nbytes: int) -> torch.Tensor:
        """The pages go back to the system when the tensor's storage is dropped."""
        size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            if self._slab is None or self._used + size > len(self._slab):
                if self._slab is not None:
                    _release(self._slab, self._used, len(self._slab) - self._used)
                self._slab, self._used = _new_slab(max(size, _SLAB_BYTES)), 0
            slab, start = self._slab, self._used
            self._used += size
        view = memoryview(slab)[start : start + nbytes]
        weakref.finalize(view, _release, slab, start, size).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8)


def _new_slab(size: int) -> mmap.mmap:
    try:
        slab = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"the system refused {size:,} bytes for a weight") from error
    with suppress(OSError):  # it has no huge pages
        slab.madvise(mmap.MADV_HUGEPAGE)
    return slab


def _release(slab: mmap.mmap, start: int, size: int) -> None:
    with suppress(OSError, ValueError):  # the range is locked, or empty
        slab.madvise(mmap.MADV_DONTNEED, start, size)


_SLABS = _Slabs()


def new_bytes(nbytes: int) -> torch.Tensor:
    if sys.platform == "linux" and nbytes >= _LEAST_BYTES:
        return _SLABS.take(nbytes)
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
