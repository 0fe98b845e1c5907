"""One sequence's keys and values, in pages that are never moved as it grows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bitlathe_core.decoder import PAGE, CacheShape

_WORTH_ASKING = 64 << 20  # bytes, for the 100 us that it takes to ask what is free


class Pages:
    def __init__(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.pages: list[Tensor] = []
        self._shared = 0
        """How many of the first pages another sequence may hold too."""

    def fork(self, length: int) -> Pages:
        """A copy of the first positions, which shares the full pages until one is written."""
        other, full = Pages(self.shape, self.dtype, self.device), length // PAGE
        partial = self.pages[full : -(-length // PAGE)]
        other.pages = self.pages[:full] + [page.clone() for page in partial]
        other._shared, self._shared = full, max(self._shared, full)
        return other

    def reserve(self, past: int, tokens: int) -> None:
        """Makes the positions after `past` writable."""
        if (first := past // PAGE) < self._shared:
            self.pages[first:] = [self.pages[first].clone()]
            self._shared = first
        while len(self.pages) * PAGE < past + tokens:
            self.pages.append(torch.empty(self.shape.page, dtype=self.dtype, device=self.device))

    def widen(self) -> None:
        if self.dtype != torch.float32:
            self.pages = [page.float() for page in self.pages]
            self.dtype, self._shared = torch.float32, 0

    def read(self, layer: int, start: int, end: int) -> Tensor:
        """[keys then values, heads, positions, head_dim]"""
        _, heads, head_dim = self.shape
        states = torch.empty(2, heads, end - start, head_dim, dtype=self.dtype, device=self.device)
        for held, span in self._spans(layer, start, end):
            states[0, :, span], states[1, :, span] = held
        return states

    def write(self, layer: int, start: int, keys: Tensor, values: Tensor) -> None:
        for held, span in self._spans(layer, start, start + keys.shape[1]):
            held[0].copy_(keys[:, span])
            held[1].copy_(values[:, span])

    def _spans(self, layer: int, start: int, end: int) -> list[tuple[list[Tensor], slice]]:
        """Each page's keys and values between two positions, and their place counted from start."""
        spans = []
        for base in range(start - start % PAGE, end, PAGE):
            low, high = max(start, base), min(end, base + PAGE)
            views = self.shape.views(self.pages[base // PAGE])
            held = [view[layer, :, low - base : high - base] for view in views]
            spans.append((held, slice(low - start, high - start)))
        return spans


def reserve(requests: Sequence[tuple[Pages, int, int]]) -> None:
    """Takes each sequence's pages, past and new tokens. Raises MemoryError if they cannot fit."""
    missing = sum(
        max(0, -(-(past + tokens) // PAGE) - len(it.pages))
        * math.prod(it.shape.page)
        * it.dtype.itemsize
        for it, past, tokens in requests
    )
    try:
        # The system grants memory that it does not have, and kills the process when that is used.
        if missing > _WORTH_ASKING and missing > (free := _free_bytes()):
            raise MemoryError(f"only {free / 1e9:.1f} GB is free")
        for pages, past, tokens in requests:
            pages.reserve(past, tokens)
    except (MemoryError, RuntimeError) as error:
        positions = sum(past + tokens for _, past, tokens in requests)
        raise MemoryError(
            f"the cache needs {missing / 1e9:.1f} GB more to hold {positions:,} tokens; use a "
            f"shorter prompt or a smaller batch ({error})"
        ) from None


def _free_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().available + psutil.swap_memory().free)
