"""Collects the launches for some number of rows, and finds them their memory."""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe_core import decoder as ops
from bitlathe_cuda._compiler import Variant
from bitlathe_cuda._decoder.weights import Weights
from bitlathe_cuda._runtime import Gpu
from bitlathe_cuda._signatures import ARGUMENTS, TYPES

THREADS = 128
_BLOCKS_PER_MULTIPROCESSOR = 16
"""As many as it can hold. Each loops over its share of the work."""


class Matrix(NamedTuple):
    """The kernels' struct Columns."""

    address: int
    pitch: int
    width: int

    @classmethod
    def of(cls, tensor: Tensor) -> Matrix:
        return cls(tensor.data_ptr(), tensor.shape[1], tensor.shape[1])

    def part(self, columns: ops.Columns) -> Matrix:
        return Matrix(self.address + 4 * columns.start, self.pitch, columns.width)


class Launch(NamedTuple):
    variant: Variant
    blocks: int
    threads: int
    shared_bytes: int
    arguments: bytes


class Scratch:
    """The memory that all decoders on one stream work in, one step after another."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        """Whoever holds it may queue a step."""
        self._device = device
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, floats: int) -> Tensor:
        """One that outgrows its buffer gets a new one. Earlier graphs keep the old."""
        if name not in self._buffers or len(self._buffers[name]) < floats:
            self._buffers[name] = torch.empty(floats, dtype=torch.float32, device=self._device)
        return self._buffers[name][:floats]


class Recording:
    def __init__(
        self,
        gpu: Gpu,
        call: ops.DecodeCall,
        weights: Weights,
        scratch: Scratch,
        step: int,
        rows: int,
    ) -> None:
        self.gpu, self.call, self.weights, self._scratch = gpu, call, weights, scratch
        self.step = step
        """The address of the table."""
        self.rows = rows
        """The most that the launches are to serve."""
        self.launches: list[Launch] = []
        self.memory: list[Tensor] = []
        """What the launches need alive."""

    def buffer(self, name: str, floats: int) -> int:
        self.memory.append(self._scratch.take(name, floats))
        return self.memory[-1].data_ptr()

    def matrix(self, name: str, rows: int, width: int) -> Matrix:
        """Its rows are aligned to cache lines."""
        pitch = -(-width // 32) * 32
        return Matrix(self.buffer(name, rows * pitch), pitch, width)

    def launch(self, variant: Variant, grid: tuple[int, int, int], *fields: float) -> None:
        self.launches.append(Launch(variant, *grid, ARGUMENTS[variant.kernel].pack(*fields)))

    def by_units(
        self,
        kernel: str | Variant,
        units: int,
        *fields: float,
        threads: int = THREADS,
        shared_bytes: int = 0,
    ) -> None:
        """For a kernel that takes the table and then these fields, and loops over units of work."""
        variant = Variant(kernel) if isinstance(kernel, str) else kernel
        self.launch(variant, (self._blocks(units), threads, shared_bytes), self.step, *fields)

    def by_values(self, kernel: str | Variant, per_row: int, *fields: float) -> None:
        self.by_units(kernel, self.rows * -(-per_row // THREADS), *fields)

    def copy(
        self,
        count: int,
        source: Matrix,
        target: Matrix,
        *,
        rows: int = 0,
        perm: int = 0,
        source_dtype: torch.dtype = torch.float32,
        target_dtype: torch.dtype = torch.float32,
    ) -> None:
        """`count` is the word of the table that counts the rows, and `rows` one that lists them."""
        grid = self._blocks(self.rows * -(-target.width // THREADS)), THREADS, 0
        lists = self.step + 8 * count, rows and self.step + 8 * rows, perm
        matrices = source.address, target.address, source.pitch, target.pitch, target.width
        types = TYPES[source_dtype], TYPES[target_dtype]
        self.launch(Variant("copy_rows"), grid, *lists, *matrices, *types)

    def _blocks(self, units: int) -> int:
        return max(1, min(units, _BLOCKS_PER_MULTIPROCESSOR * self.gpu.multiprocessors))
