"""A step as the words that _device/step.cuh reads."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from bitlathe_core import decoder as ops
from bitlathe_cuda._decoder.weights import Weights

ROWS, OUTPUTS, LOGITS = 0, 2, 3
"""The words that count these."""
_HEADER_WORDS, _ROW_WORDS, _SEQUENCE_WORDS = 4, 4, 12
_NO_RECURRENCE = [0] * 6


class Table(NamedTuple):
    words: array[int]
    outputs: int
    """The word at which the rows that give outputs are listed."""
    logits: int


def write(step: ops.Step, weights: Weights) -> Table:
    rows: list[int] = []
    sequences: list[int] = []
    lists: list[int] = []
    outputs: list[int] = []
    logits: list[int] = []
    count, first = len(step.positions), 0
    ids, rotations = step.token_ids or [], {}
    ids = ids if len(ids) == count else [0] * count  # a program with no Embed is given any
    start = _HEADER_WORDS + _ROW_WORDS * count + _SEQUENCE_WORDS * len(step.sequences)
    for index, sequence in enumerate(step.sequences):
        end = first + sequence.tokens
        for place, row in enumerate(range(first, end), sequence.past):
            rows += index, place, step.positions[row], ids[row]
        outputs += range(end - sequence.outputs, end)
        logits += range(end - sequence.logits, end)

        if (key := id(sequence.rotations)) not in rotations:
            rotations[key] = start + len(lists)
            lists += _rotations(sequence, weights)
        pages = -(-(sequence.past + sequence.tokens) // ops.PAGE)
        sequences += first, sequence.tokens, weights.address(sequence.mask), rotations[key]
        sequences += start + len(lists), pages, *_recurrence(sequence.recurrence)
        for held in sequence.pages:
            lists += [page.address if page else 0 for page in held[:pages]]
        first = end
    header = [count, len(step.sequences), len(outputs), len(logits)]
    words = array("q", header + rows + sequences + lists + outputs + logits)
    return Table(words, start + len(lists), len(words) - len(logits))


def _rotations(sequence: ops.Sequence, weights: Weights) -> Iterator[int]:
    for frequencies, scaling in sequence.rotations:
        yield from (*weights.vector(frequencies), frequencies.numel())
        yield from struct.unpack("I", struct.pack("f", scaling))


def _recurrence(recurrence: ops.Recurrence | None) -> list[int]:
    if recurrence is None:
        return _NO_RECURRENCE
    before, after, replay, replayed, log, logged = recurrence
    return [
        *(page.address if page else 0 for page in (before, replay, after, log)),
        replayed,
        logged,
    ]
