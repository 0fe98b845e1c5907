"""The states of earlier sequences, kept so that a prompt that begins alike is not read again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from bitlathe._engine.runner import State
from bitlathe_core.decoder import PAGE

Tokens = NDArray[np.int32]
_Key = tuple[Hashable, int]

_COMPARED = 8
"""Of the entries that share a prompt's last whole page, how many are searched for more tokens."""


@dataclass(eq=False)
class _Entry:
    tokens: Tokens
    state: State
    resumes: list[_Key]
    passes: list[_Key]


class Prefixes:
    """Only sequences of the same `scope` share. The entry that was used longest ago goes first.

    An entry is found by the hash of its start, at each page's edge and at the ends of its prompt
    and of its answer. So a search costs the same however many are kept.
    """

    def __init__(self) -> None:
        self._entries: dict[_Entry, None] = {}
        self._resumable: dict[_Key, dict[_Entry, None]] = {}
        self._passed: Counter[_Key] = Counter()
        self._factors = np.zeros(0, np.uint64)

    def __len__(self) -> int:
        return len(self._entries)

    def keep(self, scope: Hashable, tokens: list[int], state: State, prompt_length: int) -> None:
        """Keeps a fork of the state, unless the same tokens are already kept."""
        length = state.length
        own = np.array(tokens[:length], np.int32)
        hashes, edges = self._hashes(own), range(0, length + 1, PAGE)
        ends = {min(prompt_length, length), length}
        resumes = [(scope, hashes[at]) for at in {*edges, *ends} if state.can_return_to(at)]
        if not length or all(key in self._resumable for key in resumes):
            return
        entry = _Entry(own, state.fork(length), resumes, [(scope, hashes[at]) for at in edges])
        self._entries[entry] = None
        self._passed.update(entry.passes)
        for key in resumes:
            self._resumable.setdefault(key, {})[entry] = None

    def find(
        self, scope: Hashable, tokens: Tokens, most: int, by_token: bool
    ) -> tuple[State | None, int]:
        """A state that can return to as many of the tokens as any, up to `most`, and how many.

        Without `by_token` only whole pages or a whole earlier turn count. Otherwise a client could
        spell out another's prompt, a token at a time, from how much of its own was cached.
        """
        hashes = self._hashes(tokens[: most + 1])
        for at in range(len(hashes) - 1, -1, -1):
            best, found = 0, None
            for entry in islice(reversed(self._resumable.get((scope, hashes[at]), {})), _COMPARED):
                common = common_length(entry.tokens, tokens)
                length = min(most, common if by_token else at)
                length = length if entry.state.can_return_to(length) else min(most, at)
                if common >= at and length > best and entry.state.can_return_to(length):
                    best, found = length, entry
            if found:
                self._entries[found] = self._entries.pop(found)
                return found.state, best
        return None, 0

    def shared_pages(self, scope: Hashable, tokens: Tokens) -> int:
        """How many of the first pages an earlier sequence had too, whether or not it kept them."""
        hashes = self._hashes(tokens)[PAGE::PAGE]
        return sum((scope, value) in self._passed for value in hashes)

    def make_room(self, take: Callable[..., None], *arguments: int) -> bool:
        """Drops entries until `take` has enough memory. Returns whether it got that."""
        while True:
            with suppress(MemoryError):
                take(*arguments)
                return True
            if not self.drop_oldest():
                return False

    def drop_oldest(self) -> bool:
        if (entry := next(iter(self._entries), None)) is None:
            return False
        del self._entries[entry]
        self._passed.subtract(entry.passes)
        for key in entry.passes:
            if not self._passed[key]:
                del self._passed[key]
        for key in entry.resumes:
            del self._resumable[key][entry]
            if not self._resumable[key]:
                del self._resumable[key]
        return True

    def _hashes(self, tokens: Tokens) -> list[int]:
        """Of each start, from the empty one on. A collision costs time: hits are compared."""
        if (missing := len(tokens) - len(self._factors)) > 0:
            more = np.random.default_rng().integers(1 << 64, size=2 * missing, dtype=np.uint64)
            self._factors = np.append(self._factors, more)
        terms = (tokens + 1).astype(np.uint64) * self._factors[: len(tokens)]
        return [0, *terms.cumsum().tolist()]


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
