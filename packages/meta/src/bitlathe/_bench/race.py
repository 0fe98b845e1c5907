"""Times entrants in turns, so that a noisy machine slows them all alike."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from bitlathe._bench.entrant import Declined, Entrant

_MIN_ROUNDS = 3
_TURN_SECONDS = 0.015
_PAUSE_SECONDS = 0.01
"""Lets the last entrant's threads stop spinning."""
_LAP_SECONDS = 0.1
"""Reading the copies takes a few milliseconds. A lap longer than this is bound by arithmetic."""


class Runner:
    """An entrant with its input: checked, warmed up and ready to take turns."""

    def __init__(self, entrant: Entrant, x: torch.Tensor, n: int) -> None:
        self._products = entrant.products_per_call
        self._wait: Callable[[], None] = (
            entrant.wait or torch.get_device_module(x.device).synchronize
        )
        calls = entrant.bind(x)
        _check(calls[0](), x, n, entrant)

        fastest, used = math.inf, []
        for call in calls:
            fastest = min(fastest, self._time(iter([call]), 1))
            used.append(call)
            if fastest * len(used) > _LAP_SECONDS:
                break
        # Each call takes the copy that was read longest ago, which has left the caches.
        self._calls = itertools.cycle(used)
        self._calls_per_turn = math.ceil(_TURN_SECONDS / fastest)
        self.samples: list[float] = []

    def _time(self, calls: Iterator[Callable[[], object]], count: int) -> float:
        self._wait()
        start = time.perf_counter()
        for call in itertools.islice(calls, count):
            call()
        self._wait()
        return time.perf_counter() - start

    def take_turn(self) -> None:
        time.sleep(_PAUSE_SECONDS)
        if self._calls_per_turn > 1:
            next(self._calls)()  # wakes the threads
        seconds = self._time(self._calls, self._calls_per_turn)
        self.samples.append(seconds / self._calls_per_turn / self._products)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / self.seconds


def race(runners: Sequence[Runner], seconds: float) -> None:
    """Runs whole rounds, for about `seconds` for each runner."""
    deadline = time.perf_counter() + seconds * len(runners)
    for finished in itertools.count(1):
        for runner in runners:
            runner.take_turn()
        if finished >= _MIN_ROUNDS and time.perf_counter() >= deadline:
            return


def _check(output: object, x: torch.Tensor, n: int, entrant: Entrant) -> None:
    y = torch.as_tensor(entrant.read(output)).cpu()
    if y.shape != (len(x), n):
        raise Declined(f"wrong output: its shape is {tuple(y.shape)}, not {(len(x), n)}")
    rows = torch.linspace(0, len(x) - 1, min(len(x), 16)).long()
    expected = x.cpu()[rows].float() @ entrant.tile.T
    # Scaled by the whole tile's outputs, since a few outputs may all be near zero.
    typical = expected.square().mean().sqrt()
    difference = y[rows].float() - expected[:, torch.arange(n) % len(entrant.tile)]
    error = float(difference.square().mean().sqrt() / typical)
    if not error <= entrant.tolerance:
        raise Declined(f"wrong output: its relative error is {error:.2g}")
