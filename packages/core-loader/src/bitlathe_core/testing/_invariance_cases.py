"""The cases for `Backend.batch_invariant`: a row alone, and among others, gives the same bits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch

from bitlathe_core import decoder as ops
from bitlathe_core.contract import Backend, Kernel, Parts
from bitlathe_core.testing._cache_cases import AttentionCase, RecurrentCase
from bitlathe_core.testing._case import Array, deck, to_numpy, to_torch
from bitlathe_core.testing._decoder_case import DecodeCase
from bitlathe_core.testing._decoder_cases import ExpertsCase, ProjectCase, RowwiseCase
from bitlathe_core.testing._format2_cases import ENCODINGS, EncodedLinearCase
from bitlathe_core.testing._weight_cases import DTYPES, WIDTHS, LinearCase

SUBSETS = (1, 2, 3, 4, 5, 6, 7, 11, 16, 20)
"""How many rows are run again, apart from the rest."""
THREADS = (1, 2, 3, 16)
CHUNKS = (1, 1, 2, 3, 5, 18, 70, 200)
"""The tokens of a sequence in each step, in some order."""


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _assert_same_bits(found: Array, expected: Array, between: str) -> None:
    same = (found.view(np.int64) == expected.view(np.int64)) | np.isnan(found) & np.isnan(expected)
    assert same.all(), f"{(~same).sum()} of {same.size} values differ between {between}"


@dataclass(frozen=True)
class LinearInvariance:
    """The call of `whole`, and then calls with some of its rows, in another order."""

    whole: LinearCase

    def __str__(self) -> str:
        return f"invariance-{self.whole}"

    def check(self, backend: Backend, device: torch.device) -> bool:
        """Raises AssertionError if a row changes. Returns whether there was any to compare."""
        case, rng = self.whole, self.whole.generator()
        weight, x = case.weight(rng), self._activations(rng)
        bias = to_torch(rng.standard_normal(case.shape[0]), case.dtype, device)
        packed: dict[str, Parts] = {}

        def run(rows: Array) -> tuple[str, Array] | None:
            kernel = backend.select(replace(case.call(device), rows=len(rows)))
            if not isinstance(kernel, Kernel):
                return None
            if kernel.layout.name not in packed:
                packed[kernel.layout.name] = case.pack(weight, kernel, device)
            x_in = to_torch(x[rows], case.dtype, device)
            with threads(int(rng.choice(THREADS))):
                return kernel.name, to_numpy(kernel.run(x_in, packed[kernel.layout.name], bias))

        if (together := run(np.arange(case.rows))) is None:
            return False
        compared = False
        for count in SUBSETS:
            rows = rng.permutation(case.rows)[:count]
            if (apart := run(rows)) is None:
                continue
            compared = True
            between = f"{apart[0]} with {count} rows and {together[0]} with {case.rows}, in {self}"
            _assert_same_bits(apart[1], together[1][rows], between)
        return compared

    def _activations(self, rng: np.random.Generator) -> Array:
        """Rows of many sizes. Some share huge columns, and others have their own, or none."""
        size = self.whole.rows, self.whole.shape[1]
        x = rng.standard_normal(size) * 2.0 ** rng.integers(-8, 1, (size[0], 1))
        x[::3] *= rng.standard_normal(size)[::3] ** 2
        x[::2, [3, 40]] *= 50
        x[5], x[7, -1] = 0, np.nan
        return x


@dataclass(frozen=True)
class DecodeInvariance:
    """The program of `whole` reads a sequence at once, and then in chunks among other sequences."""

    whole: DecodeCase

    def __str__(self) -> str:
        return f"invariance-{self.whole}"

    def check(self, backend: Backend, device: torch.device) -> bool:
        """Raises AssertionError if a token changes. Returns whether there was any to compare."""
        case, rng = self.whole, self.whole.generator()
        trial = case.trial(rng, device)
        program, length = trial.program, sum(CHUNKS)
        kernel = backend.select(ops.DecodeCall(device, case.dtype, case.exact, program))
        if not isinstance(kernel, Kernel):
            return False
        assert program.input is not None
        x = rng.standard_t(4, (length, program.input.width))
        rotations = trial.step.sequences[0].rotations if trial.step else ()

        def run(*parts: tuple[ops.Sequence, Array]) -> Array:
            sequences = [
                it._replace(tokens=len(rows), outputs=len(rows), rotations=rotations)
                for it, rows in parts
            ]
            positions = [it.past + i for it in sequences for i in range(it.tokens)]
            x_in = to_torch(np.concatenate([rows for _, rows in parts]), case.dtype, device)
            with threads(int(rng.choice(THREADS))):
                return to_numpy(kernel.run(x_in, ops.Step(sequences, positions))[0])

        at_once = run((new_sequence(program.cache, length, device), x))
        sequence = new_sequence(program.cache, length, device)
        for count in rng.permutation(CHUNKS).tolist():
            rows, others = slice(sequence.past, sequence.past + count), int(rng.choice([0, 1, 40]))
            before = [(new_sequence(program.cache, others, device), x[-others:] * 3)]
            found = run(*(before if others else []), (sequence, x[rows]))[others:]
            between = f"{count} tokens after {others} of another sequence and all {length}"
            _assert_same_bits(found, at_once[rows], f"{between}, in {self}")
            sequence = sequence._replace(past=rows.stop)
        return True


def new_sequence(cache: ops.CacheShape, length: int, device: torch.device) -> ops.Sequence:
    def zeros(size: int) -> ops.Page:
        page = ops.Page(size, device)
        page.tensor.zero_()
        return page

    pages: list[list[ops.Page | None]] = [
        [zeros(size) for _ in range(0, length, ops.PAGE)] for size in cache.page_bytes
    ]
    state = zeros(cache.recurrent_bytes) if cache.recurrent_bytes else None
    recurrence = None if state is None else ops.Recurrence(state, state)
    return ops.Sequence(0, 0, pages=tuple(pages), recurrence=recurrence)


InvarianceCase = LinearInvariance | DecodeInvariance


def invariance_cases(backend: Backend, full: bool = False) -> Iterator[InvarianceCase]:
    """Those of each operation for which the backend makes the promise."""
    if "linear" in backend.batch_invariant:
        yield from map(LinearInvariance, _linear_cases(backend, full))
    if "decode" in backend.batch_invariant:
        yield from map(DecodeInvariance, _decode_cases())


def _decode_cases() -> Iterator[DecodeCase]:
    for exact in (False, True):
        common = torch.float32, exact
        yield RowwiseCase(*common, 2, 3, 37, "silu")
        yield ProjectCase(*common, 1, 576, (4, 3, None), 8)
        yield ExpertsCase(*common, 1, 4, 2, "silu")
        yield AttentionCase(*common, (6, 2), 40, ((0, 1),), None)
        yield AttentionCase(*common, (1, 1), 16, ((0, 1),), 70, "sinks" if exact else "int8")
        yield RecurrentCase(*common, (2, 4, 16, 40), 4, ((0, 1, 0),))


def _linear_cases(backend: Backend, full: bool) -> Iterator[LinearCase]:
    shapes, rows = deck(((19, 2112), (70, 576), (35, 1104), (5, 4160), (40, 200))), deck((67, 83))
    # Results of 16 bits would hide most differences.
    dtypes, scales = deck((*DTYPES, *[torch.float32] * 6)), deck((torch.float16, torch.float32))
    groups, widths = deck((16, 32, 64, 128, None)), deck(WIDTHS)
    for _ in range(8 if full else 1):
        for bits, (group, exact) in product(WIDTHS, ((64, False), (0, False), (0, True))):
            weight = bits, group or next(groups), next(shapes), next(dtypes), next(scales)
            yield LinearCase(*weight, next(rows), exact, True, "outliers")
        for encoding, exact in product(ENCODINGS, (False, True)):
            bits = 4 if "table" in encoding and not exact else next(widths)
            weight = bits, next(groups), next(shapes), next(dtypes), next(scales)
            case = EncodedLinearCase(*weight, next(rows), exact, True, "outliers", encoding)
            if case.info.encoding.additions <= {*backend.format_additions}:
                yield case
