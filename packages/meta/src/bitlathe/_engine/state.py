"""What the layers of a native step remember of one sequence."""

from __future__ import annotations

import copy
from collections.abc import Iterator

from torch import Tensor

from bitlathe._engine.pool import Lease, Pool, PooledPage
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import PAGE


class PagedState:
    """A step is `reserve`, `sequence` and `advance`. It changes nothing before `advance`.

    The exception is `in_place`, which lets a step overwrite the recurrent page and so saves a copy.
    Whoever asks for it must drop the state if a step does not finish.
    """

    def __init__(self, shape: ops.CacheShape, pool: Pool, in_place: bool = False) -> None:
        self.shape, self.pool, self._in_place = shape, pool, in_place
        self.length = 0
        self.is_long = False
        """Whether its keys were turned by the frequencies for long texts."""
        self.pages: tuple[list[PooledPage | None], ...] = tuple([] for _ in shape.windows)
        self._writable = 0
        """From this position on, no other state reads the pages."""
        self.recurrent: PooledPage | None = None
        self._owns_recurrent = False
        self._log: PooledPage | None = None
        self._settled = 0
        """The tokens that the recurrent page has seen. The log has the rest."""
        self._next: PooledPage | None = None
        self._next_log: PooledPage | None = None

    def reserve(self, tokens: int, drafted: int = 0) -> None:
        """Makes room for more tokens, of which the last `drafted` may yet be taken back."""
        shape, first, end = self.shape, self.length // PAGE, self.length + tokens
        if self.length < self._writable:
            copies = [self._copy(held[first]) for held in self.pages] if self.length % PAGE else []
            for index, held in enumerate(self.pages):
                held[first:] = copies[index : index + 1]
            self._writable = first * PAGE
        for held, size in zip(self.pages, shape.page_bytes, strict=True):
            while len(held) * PAGE < end:
                held.append(self.pool.page(size))
        if shape.recurrent_bytes:
            if self._next is None and not (self._in_place and self._owns_recurrent):
                self._next = self.pool.page(shape.recurrent_bytes)
            self._next_log = None
            if drafted:
                self._next_log = self.pool.page(drafted * shape.log_bytes)

    def sequence(
        self,
        tokens: int,
        outputs: int,
        logits: int,
        rotations: tuple[ops.Rotation, ...],
        drafted: int = 0,
        mask: Tensor | None = None,
        read: int = 0,
    ) -> ops.Sequence:
        """For the part of a step that comes after its first `read` tokens."""
        recurrence = None
        if after := self._next or self.recurrent:
            before, replayed = (after, 0) if read else (self.recurrent, self.length - self._settled)
            recurrence = ops.Recurrence(before, after, self._log, replayed, self._next_log, drafted)
        pages: tuple[list[ops.Page | None], ...] = self.pages  # type: ignore[assignment]
        past = self.length + read
        return ops.Sequence(tokens, outputs, logits, past, pages, recurrence, rotations, mask)

    def advance(self, tokens: int, drafted: int = 0) -> None:
        """Counts a step that has run."""
        length = self.length + tokens
        if not (after := self._next or self.recurrent):
            self.length = length
            return
        # One assignment with no call in it, which an interrupt cannot cut in two.
        spare = self.recurrent if self._owns_recurrent and not self._in_place else None
        self.length, self._settled, self.recurrent, self._next, self._log, self._owns_recurrent = (
            length,
            length - drafted,
            after,
            spare,
            self._next_log,
            True,
        )
        self._next_log = None

    def forget_beyond_windows(self) -> None:
        """Frees the pages that only a return of more than a page's length could need."""
        for held, window in zip(self.pages, self.shape.windows, strict=True):
            index = (self.length - window) // PAGE - 2 if window else -1
            while index >= 0 and held[index]:
                held[index] = None
                index -= 1

    def can_return_to(self, length: int) -> bool:
        if not self._settled <= length <= self.length:
            return False
        for held, window in zip(self.pages, self.shape.windows, strict=True):
            if window and length and held[max(0, length - window) // PAGE] is None:
                return False
        return True

    def truncate(self, length: int) -> None:
        self.length = length

    def fork(self, length: int) -> PagedState:
        """A state of the first tokens. The two share their memory until one of them writes."""
        other, count = copy.copy(self), -(-length // PAGE)
        other.length, other._writable = length, count * PAGE
        other.pages = tuple(held[:count] for held in self.pages)
        other._next = other._next_log = None
        other._log = self._log if length > self._settled else None
        self._writable = max(self._writable, length)
        self._owns_recurrent = other._owns_recurrent = False
        return other

    def logged(self, layer: int) -> Tensor | None:
        """A recurrent layer's inputs of the tokens that its page has yet to see."""
        count = self.length - self._settled
        return self.shape.log_view(self._log, layer)[:count] if self._log and count else None

    def leases(self) -> Iterator[Lease]:
        recurrent = self.recurrent, self._log, self._next, self._next_log
        return (page.lease for held in (*self.pages, recurrent) for page in held if page)

    def _copy(self, page: PooledPage | None) -> PooledPage:
        assert page
        other = self.pool.page(page.lease.nbytes)
        other.tensor.copy_(page.tensor)
        return other


def bytes_for(shape: ops.CacheShape, tokens: int, chunk: int) -> int:
    """The most that a state takes on its way to this length, in steps of up to `chunk` tokens."""
    total = 2 * shape.recurrent_bytes  # after a fork, a step writes a second one
    for window, size in zip(shape.windows, shape.page_bytes, strict=True):
        held = min(tokens, window + chunk + 3 * PAGE) if window else tokens
        total += size * -(-held // PAGE)
    return total
