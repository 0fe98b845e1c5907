"""Reusing other answers' caches, so that a prompt that begins alike is not read again."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitlathe._decoder.batching import new_cache
from bitlathe._engine.sampling import Indices

_MOST_TOKENS = 32768
_LEAST_WORTH_A_COPY = 16
_COPIED_PER_READ = 64
"""At least this many tokens of a cache are copied in the time that the model reads one."""
_TEMPLATE_TOKENS = 4
"""A template may end a prompt with tokens that it omits from the next turn's."""


@dataclass(eq=False)
class _Entry:
    cache: Any
    tokens: Indices
    prompt_length: int


class PrefixCaches:
    """Holds up to `capacity` caches of finished answers, and drops the oldest first."""

    def __init__(self, model: Any, capacity: int) -> None:
        self._model, self._capacity = model, capacity
        self._entries: list[_Entry] = []

    def keep(self, cache: Any, prompt: list[int], answer: list[int]) -> None:
        if length := cache.get_seq_length():
            tokens = np.array((prompt + answer)[:length])
            self._entries.append(_Entry(cache, tokens, min(len(prompt), length)))
        while len(self._entries) > self._capacity or (
            len(self._entries) > 1 and sum(len(e.tokens) for e in self._entries) > _MOST_TOKENS
        ):
            del self._entries[0]

    def take(self, prompt: list[int], running: Iterable[tuple[list[int], Any]]) -> Any | None:
        """A cache of as much of the prompt as is known, short of its last token.

        `running` has the prompt and the cache of each answer in flight. The result is None while
        one of them is still reading a part that is worth waiting for.
        """
        wanted = np.array(prompt[:-1])
        known, entry = 0, None
        for each in self._entries:
            common = _common_length(each.tokens, wanted)
            if common > known and (self._is_spare(each, common) or _repays(each.cache, common)):
                known, entry = common, each
        shared = [(_common_length(np.array(other), wanted), cache) for other, cache in running]
        shared = [(common, cache) for common, cache in shared if _repays(cache, common - known)]
        if shared:
            common, cache = max(shared, key=lambda match: match[0])
            if cache.get_seq_length() < common:
                return None
            return self._cropped(copy.deepcopy(cache), common)
        if entry is None:
            return new_cache(self._model)
        if not self._is_spare(entry, known):  # another conversation, which may yet go on
            return self._cropped(copy.deepcopy(entry.cache), known)
        self._entries.remove(entry)
        return self._cropped(entry.cache, known)

    def _is_spare(self, entry: _Entry, common: int) -> bool:
        is_next_turn = common >= entry.prompt_length - _TEMPLATE_TOKENS
        is_next_to_go = len(self._entries) == self._capacity and entry is self._entries[0]
        return is_next_turn or is_next_to_go

    def _cropped(self, cache: Any, length: int) -> Any:
        if surplus := cache.get_seq_length() - length:
            try:
                cache.crop(-surplus)
            except RuntimeError:  # a full sliding window has forgotten what came before it
                return new_cache(self._model)
        return cache


def _repays(cache: Any, saved: int) -> bool:
    """Whether to copy this cache, rather than read that many tokens."""
    return bool(saved >= max(_LEAST_WORTH_A_COPY, cache.get_seq_length() // _COPIED_PER_READ))


def _common_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
