"""A program, the step that it runs for, and the checks that keep native code within its memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe_core.contract import Call
from bitlathe_core.decoder._cache import PAGE, CacheShape, Page
from bitlathe_core.decoder._operands import Columns, Weight, is_floats
from bitlathe_core.decoder._operations import (
    Attention,
    Convolve,
    DeltaRule,
    Embed,
    Experts,
    Head,
    Operation,
    Project,
    Rope,
)


class Rotation(NamedTuple):
    frequencies: Tensor
    scaling: float = 1.0
    """Of the cosines and sines."""


class Recurrence(NamedTuple):
    """A sequence's recurrent page, before and after a step.

    A recurrent layer cannot forget a token. So the last tokens of a step, if they are only a draft,
    stay out of `after`, and their inputs go to a log. The next step replays those that were kept.
    """

    before: Page | None
    """None stands for zeros."""
    after: Page
    """It may be `before`."""
    replay: Page | None = None
    replayed: int = 0
    """How many tokens of `replay` come between `before` and this step."""
    log: Page | None = None
    logged: int = 0
    """Fewer than the step's tokens."""


class Sequence(NamedTuple):
    tokens: int
    """How many rows of the step are its own."""
    outputs: int
    """How many of its last rows give an output."""
    logits: int = 0
    """How many of its last outputs give logits."""
    past: int = 0
    """How many positions precede the step. Later ones, and those before a window, hold anything."""
    pages: tuple[list[Page | None], ...] = ()
    """For each of the cache's windows. Those wholly before the window may be None."""
    recurrence: Recurrence | None = None
    rotations: tuple[Rotation, ...] = ()
    mask: Tensor | None = None
    """bool [past + tokens], false at each position that no query sees."""


class Step(NamedTuple):
    """The sequences take their rows in order."""

    sequences: list[Sequence]
    positions: list[int]
    """Of each row, for Rope and Temperature."""
    token_ids: list[int] | None = None
    """Of each row, for Embed."""
    vocabulary: int | None = None
    """Limits the logits to the first so many tokens."""


class Result(NamedTuple):
    output: Tensor
    """[outputs, width], of the call's dtype."""
    logits: Tensor | None
    """float32 [logits, vocabulary], if the program has a head."""


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Raises ValueError unless every operand fits, so a backend need not check sizes."""

    operations: tuple[Operation, ...]
    input: Columns | None
    output: Columns
    cache: CacheShape = field(default_factory=CacheShape)
    head: Head | None = None

    def __post_init__(self) -> None:
        if not all(it.start >= 0 < it.width for it in self._operands()):
            raise ValueError("decode: every operand needs one or more columns")
        for operation in self._parts():
            if not operation.fits(self.cache):
                kind = type(operation).__name__
                raise ValueError(f"decode: the operands of a {kind} do not fit each other")
        written = [it.layer for it in self.operations if _writes_cache(it)]  # type: ignore[union-attr]
        if len(written) != len(set(written)):
            raise ValueError("decode: two operations write the same layer of the cache")

    def __repr__(self) -> str:
        return f"Program({len(self.operations)} operations)"

    def _parts(self) -> tuple[Operation | Head, ...]:
        return (*self.operations, self.head) if self.head else self.operations

    def _operands(self) -> Iterator[Columns]:
        yield from filter(None, (self.input, self.output))
        for operation in self._parts():
            for part in operation.projections if isinstance(operation, Project) else [operation]:
                yield from (field for field in part if isinstance(field, Columns))

    @cached_property
    def columns(self) -> int:
        return max(operand.end for operand in self._operands())

    @cached_property
    def kinds(self) -> set[str]:
        """The names of its operations, and "Head" if it has one."""
        return {type(it).__name__ for it in self._parts()}

    @cached_property
    def for_all_rows(self) -> int:
        """How many operations every row needs. The later ones matter only to the outputs."""
        return max((i + 1 for i, it in enumerate(self.operations) if _writes_cache(it)), default=0)

    @cached_property
    def rotations(self) -> list[int]:
        """The most frequencies that each of a sequence's rotations may have. 0 if it is unused."""
        ropes = [it for it in self.operations if isinstance(it, Rope)]
        return [
            min((it.head_dim // 2 for it in ropes if it.rotation == index), default=0)
            for index in range(max((it.rotation + 1 for it in ropes), default=0))
        ]

    @cached_property
    def embeddings(self) -> int | None:
        """How many tokens it can embed."""
        tables = (it.weight.shape[0] for it in self.operations if isinstance(it, Embed))
        return min(tables, default=None)

    def weights(self) -> Iterator[Weight]:
        for operation in self.operations:
            if isinstance(operation, Project):
                yield from (projection.weight for projection in operation.projections)
            elif isinstance(operation, Experts):
                yield from (*operation.gate_up, *operation.down)
            elif isinstance(operation, Embed):
                yield operation.weight
        if self.head:
            yield self.head.weight


@dataclass(frozen=True)
class DecodeCall(Call):
    """`run(x, step)` returns a `Result`, and writes the step's positions of the pages.

    x is a contiguous [rows, width] tensor of `dtype`, or None if the program has no input. Threads
    may run the kernel at once. Unlike other calls this one holds weights, so it is not cached.
    """

    operation = "decode"
    dtype: torch.dtype
    exact: bool
    program: Program

    def check(self, x: Tensor | None, step: Step) -> None:
        """Raises ValueError unless these fit. A backend calls it before native code runs."""
        program, rows, ids = self.program, len(step.positions), step.token_ids
        if not rows or sum([sequence.tokens for sequence in step.sequences]) != rows:
            raise ValueError(f"decode: the sequences' tokens do not add up to {rows} positions")
        expected = program.input and (self.dtype, (rows, program.input.width))
        if (found := None if x is None else (x.dtype, tuple(x.shape))) != expected:
            raise ValueError(f"decode: x must be {expected}, got {found}")
        if (count := program.embeddings) and not (
            ids and len(ids) == rows and min(ids) >= 0 and max(ids) < count
        ):
            raise ValueError(f"decode: {rows} rows each need a token from 0 to {count - 1}")
        if step.vocabulary is not None and not (
            program.head and 0 < step.vocabulary <= program.head.weight.shape[0]
        ):
            raise ValueError(f"decode: the head does not have {step.vocabulary} tokens")
        for sequence in step.sequences:
            self._check_sequence(sequence)

    def new_result(self, step: Step) -> Result:
        """Uninitialised tensors for a kernel to fill."""
        program, device, logits = self.program, self.device, None
        if program.head:
            rows = sum([sequence.logits for sequence in step.sequences])
            vocabulary = step.vocabulary or program.head.weight.shape[0]
            logits = torch.empty(rows, vocabulary, dtype=torch.float32, device=device)
        rows = sum([sequence.outputs for sequence in step.sequences])
        output = torch.empty(rows, program.output.width, dtype=self.dtype, device=device)
        return Result(output, logits)

    def _check_sequence(self, sequence: Sequence) -> None:
        tokens, outputs, logits, past, pages, recurrence, rotations, mask = sequence
        program, cache, end = self.program, self.program.cache, past + tokens
        if not (tokens > 0 <= past and 0 <= logits <= outputs <= tokens):
            raise ValueError(f"decode: {tokens} tokens cannot give {outputs} outputs")
        if logits and not program.head:
            raise ValueError("decode: a program with no head has no logits")
        if mask is not None and (mask.dtype, mask.shape) != (torch.bool, (end,)):
            raise ValueError(f"decode: a mask must be bool [{end}]")
        if len(rotations) != len(program.rotations) or len(pages) != len(cache.windows):
            raise ValueError(
                f"decode: a sequence needs {len(program.rotations)} rotations, and "
                f"{len(cache.windows)} lists of pages"
            )
        for (frequencies, _), most in zip(rotations, program.rotations, strict=True):
            count = frequencies.numel()
            if not is_floats(frequencies, count) or 0 < most < count:
                raise ValueError(f"decode: a rotation needs 1 to {most} frequencies")
        for held, window, size in zip(pages, cache.windows, cache.page_bytes, strict=True):
            needed = held[max(0, past + 1 - (window or end)) // PAGE : -(-end // PAGE)]
            forms = {page and page.form for page in needed}
            if len(held) * PAGE < end or forms != {(size, self.device)}:
                raise ValueError(f"decode: {past} + {tokens} tokens need pages of {size} bytes")
        if cache.recurrent_bytes and not (recurrence and self._suits(recurrence, tokens)):
            raise ValueError("decode: a sequence's recurrent pages do not fit the cache")

    def _suits(self, recurrence: Recurrence, tokens: int) -> bool:
        before, after, replay, replayed, log, logged = recurrence
        cache, device = self.program.cache, self.device

        def holds(page: Page | None, count: int) -> bool:
            size, place = page.form if page else (0, device)
            return place == device and 0 <= count * cache.log_bytes <= size

        return (
            after.form == (before or after).form == (cache.recurrent_bytes, device)
            and holds(replay, replayed)
            and holds(log, logged)
            and logged < tokens
            and (log is None or log is not replay)
        )


def _writes_cache(operation: Operation) -> bool:
    if isinstance(operation, Attention):
        return operation.keys is not None
    return isinstance(operation, Convolve | DeltaRule)
