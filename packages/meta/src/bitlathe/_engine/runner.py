"""What the scheduler needs of whatever steps a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from typing_extensions import Self

from bitlathe._engine.pool import Lease
from bitlathe._engine.sampling import Floats


class State(Protocol):
    """What a model remembers of a sequence's first `length` tokens."""

    length: int
    is_long: bool

    def reserve(self, tokens: int, drafted: int = 0) -> None:
        """Makes room for a step, or raises MemoryError."""

    def can_return_to(self, length: int) -> bool: ...

    def truncate(self, length: int) -> None: ...

    def fork(self, length: int) -> Self: ...

    def leases(self) -> Iterator[Lease]: ...


class Span(NamedTuple):
    """A sequence's part of a step. Its state has reserved room for it."""

    state: Any
    """One of the runner's own."""
    tokens: list[int]
    logits: int
    """How many of the last tokens give logits."""
    drafted: int = 0
    """How many of the last tokens may be taken back."""
    outputs: int = 0
    """How many of the last tokens give hidden states, if that is more than give logits."""


class Output(NamedTuple):
    """The rows of all spans, in order."""

    logits: Floats
    """After a greedy step, each row may be just its likeliest token, as an integer."""
    hidden: Tensor | None = None


def fetch(logits: Tensor, greedy: bool) -> Floats:
    """An Output's logits. A row that is not finite comes whole, for the sampler to complain of."""
    if greedy:
        best, tokens = logits.max(-1)
        likeliest = torch.where(best.isfinite(), tokens, -1).numpy(force=True)
        if (likeliest >= 0).all():
            return likeliest
    return logits.numpy(force=True)


class Runner(Protocol):
    vocabulary: int | None
    """How many tokens it can read, if it knows."""
    reads_chunks: bool
    """Whether a prompt may come in pieces, and so also whether its start can be reused."""
    forgets_after: float
    """Past this many tokens, a state cannot return to every earlier length."""
    short_length: float
    """A longer text has other frequencies, for which its first tokens must be read again too."""
    is_remote: bool
    """Whether its logits have to be copied from a device."""

    def new_state(self, prompt_length: int) -> State: ...

    def bytes_for(self, tokens: int, drafted: int = 0) -> int:
        """The most that one state takes on its way to this length, after drafts of that many."""

    def run(self, spans: list[Span], *, greedy: bool = False) -> Output:
        """Appends each span's tokens to its state. If it raises, the states are spoiled.

        `greedy` says that only the likeliest token of each row is wanted.
        """
