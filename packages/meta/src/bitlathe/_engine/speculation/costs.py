"""What a step of some rows costs on this machine, learnt from the steps themselves."""

from __future__ import annotations

import math

_DENSE = (0.06, 0.14, 0.28, 0.5, 0.6, 0.65)
_EXPERTS = (0.3, 0.4, 0.45, 0.5, 0.55, 0.6)
"""The first guess of how the logarithm of the time grows with each doubling of the rows."""
_STEEPEST = 0.66
"""Just under log(2), so that a draft which is sure to be right is always tried."""
_MOST_SURPRISE = 0.25


class Costs:
    """A step's time also follows the length of the text and the machine's load. Those are nearly
    the same for two steps in a row, so it learns from the ratios of such pairs.
    """

    def __init__(self, has_experts: bool) -> None:
        self._slopes = list(_EXPERTS if has_experts else _DENSE)
        self._lessons = [0.0] * len(self._slopes)
        self._last: tuple[int, float] | None = None
        self._known: dict[int, float] = {}
        self.seconds = 0.0
        """Of a step of one row."""

    def of(self, rows: int) -> float:
        """In steps of one row."""
        if rows not in self._known:
            growth = zip(self._slopes, self._doublings(rows), strict=True)
            self._known[rows] = math.exp(sum([slope * part for slope, part in growth]))
        return self._known[rows]

    def learn(self, rows: int, seconds: float) -> None:
        last, self._last = self._last, (rows, seconds)
        self.seconds += (seconds / self.of(rows) - self.seconds) * (0.1 if self.seconds else 1)
        if last is None or last[0] == rows or not last[1] or not seconds:
            return
        surprise = math.log(seconds / last[1] * self.of(last[0]) / self.of(rows))
        surprise = max(-_MOST_SURPRISE, min(surprise, _MOST_SURPRISE))
        parts = [
            a - b for a, b in zip(self._doublings(rows), self._doublings(last[0]), strict=True)
        ]
        size = 0.5 + sum([part * part for part in parts])
        for index, part in enumerate(parts):
            if part:
                self._lessons[index] += abs(part)
                rate = max(0.05, 2 / (4 + self._lessons[index]))
                slope = self._slopes[index] + rate * surprise * part / size
                self._slopes[index] = max(0.0, min(slope, _STEEPEST))
        self._known.clear()

    def pause(self) -> None:
        """The next step is not to be compared with the last."""
        self._last = None

    def _doublings(self, rows: int) -> list[float]:
        """How much of each doubling the rows cover. The last stands for all later ones."""
        power, last = math.log2(rows), len(self._slopes) - 1
        return [max(0.0, min(power - index, 1)) for index in range(last)] + [max(0.0, power - last)]
