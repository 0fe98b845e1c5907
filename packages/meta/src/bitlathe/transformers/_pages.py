"""Giving back the pages of a float checkpoint as its tensors are quantized.

transformers maps its files until the load ends, so the whole float model would count as ours.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor


class MappedFiles:
    def __init__(self, files: Sequence[Path]) -> None:
        self.paths = {str(path.resolve()) for path in files}

    @functools.cached_property
    def ranges(self) -> list[range]:
        """Where the files are mapped. They are all open by the time the first tensor arrives."""
        maps = Path("/proc/self/maps")
        lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
        rows = [line.split(maxsplit=5) for line in lines]
        spans = [row[0].split("-") for row in rows if row[-1] in self.paths]
        return [range(int(start, 16), int(stop, 16)) for start, stop in spans]

    def release(self, tensor: Tensor) -> None:
        """Unmaps the tensor's pages if they are the file's, from which they can be read again."""
        if sys.platform != "linux" or not (tensor.is_cpu and tensor.is_contiguous()):
            return
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        stop = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start < stop and any(start in span and stop - 1 in span for span in self.ranges):
            madvise = ctypes.CDLL(None).madvise
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
