"""How often guesses of some kind have been right."""

from __future__ import annotations

_PRIOR_WEIGHT = 4
_MEMORY = 0.95


class Acceptance:
    """A running share, which starts from what is usual and follows the text as that changes."""

    __slots__ = ("_hits", "_prior", "_trials", "chance")

    def __init__(self, prior: float) -> None:
        self.chance = self._prior = prior
        self._hits = self._trials = 0.0

    def count(self, was_right: bool) -> None:
        self._hits = self._hits * _MEMORY + was_right
        self._trials = self._trials * _MEMORY + 1
        self.chance = (self._hits + _PRIOR_WEIGHT * self._prior) / (self._trials + _PRIOR_WEIGHT)
