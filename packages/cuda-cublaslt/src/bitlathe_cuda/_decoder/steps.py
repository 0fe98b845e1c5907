"""Runs a program's steps. Each is one copy to the device and one graph, and never waits for it.

What enters and leaves the graph is launched directly, since those tensors are new at each step. The
GPU is busy with the graph by the time that the head is queued.
"""

from __future__ import annotations

import threading
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from bitlathe_core import decoder as ops
from bitlathe_core.tensors import check_memory
from bitlathe_cuda._bindings import native
from bitlathe_cuda._decoder import operations, products, table
from bitlathe_cuda._decoder.recording import Matrix, Recording, Scratch
from bitlathe_cuda._decoder.weights import Weights
from bitlathe_cuda._runtime import Gpu

LEAST_ROWS = 8
"""The smallest graph serves this many, as one tile of the tensor cores does. Each next doubles."""
LEAST_WORDS = 4096

_scratches: WeakValueDictionary[tuple[Gpu, int], Scratch] = WeakValueDictionary()
_scratches_lock = threading.Lock()


class _Replay(NamedTuple):
    graph: native.Graph
    words: Tensor
    matrix: Matrix
    memory: list[Tensor]


class Decoder:
    def __init__(self, gpu: Gpu, call: ops.DecodeCall) -> None:
        self._gpu, self._call, self._weights = gpu, call, Weights(call.device)
        self._scratches: dict[int, Scratch] = {}
        self._replays: dict[tuple[int, int], _Replay] = {}
        """By their stream and their most rows."""

    def run(self, x: Tensor | None, step: ops.Step) -> ops.Result:
        call, program, stream = self._call, self._call.program, self._gpu.stream()
        call.check(x, step)
        if x is not None:
            check_memory("cuda", x, x.nbytes, call.device)
        (output, logits), written = call.new_result(step), table.write(step, self._weights)
        given = torch.frombuffer(written.words, dtype=torch.int64)
        with self._scratch(stream).lock:
            graph, words, matrix, _ = self._replay(stream, len(step.positions), len(given))
            # From memory that is not pinned, the driver has read the words when this returns.
            words[: len(given)].copy_(given, non_blocking=True)
            if x is not None and program.input:
                rec, target = self._recording(stream, words, len(x)), matrix.part(program.input)
                rec.copy(table.ROWS, Matrix.of(x), target, source_dtype=call.dtype)
                self._queue(rec, stream)
            graph.launch(stream)
            if len(output):
                rec = self._recording(stream, words, len(output))
                ends = matrix.part(program.output), Matrix.of(output)
                rec.copy(table.OUTPUTS, *ends, rows=written.outputs, target_dtype=call.dtype)
                self._queue(rec, stream)
            if program.head and logits is not None and len(logits):
                rec = self._recording(stream, words, len(logits))
                products.head(rec, matrix, program.head, written.logits, Matrix.of(logits))
                self._queue(rec, stream)
        return ops.Result(output, logits)

    def _scratch(self, stream: int) -> Scratch:
        if stream not in self._scratches:
            with _scratches_lock:
                new = Scratch(self._call.device)
                self._scratches[stream] = _scratches.setdefault((self._gpu, stream), new)
        return self._scratches[stream]

    def _recording(self, stream: int, words: Tensor, rows: int) -> Recording:
        scratch = self._scratches[stream]
        return Recording(self._gpu, self._call, self._weights, scratch, words.data_ptr(), rows)

    def _queue(self, rec: Recording, stream: int) -> None:
        for launch in rec.launches:
            self._gpu.function(launch.variant).launch(stream, *launch[1:])

    def _replay(self, stream: int, rows: int, words: int) -> _Replay:
        key = stream, max(LEAST_ROWS, 1 << (rows - 1).bit_length())
        if key not in self._replays or len(self._replays[key].words) < words:
            with torch.inference_mode(False):  # it is written after that mode has ended
                self._replays[key] = self._build(*key, max(LEAST_WORDS, 4 * words))
        return self._replays[key]

    def _build(self, stream: int, rows: int, count: int) -> _Replay:
        words = torch.zeros(count, dtype=torch.int64, device=self._call.device)
        rec, graph = self._recording(stream, words, rows), self._gpu.new_graph()
        matrix = rec.matrix("program", rows, self._call.program.columns)
        operations.record(rec, matrix)
        for launch in rec.launches:
            graph.add(self._gpu.function(launch.variant), *launch[1:])
        return _Replay(graph, words, matrix, rec.memory)
