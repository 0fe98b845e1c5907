"""The models' thread."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from bitlathe._engine.scheduler import Scheduler
from bitlathe._server import limits

_IDLE_SECONDS = 0.1


class Worker:
    """It steps the language model, if there is one, and makes `calls` between the steps."""

    def __init__(self, scheduler: Scheduler | None) -> None:
        self.scheduler = scheduler
        self.calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.last_progress = time.monotonic()

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() - self.last_progress > limits.STUCK_SECONDS

    def run(self, is_needed: Callable[[], bool]) -> None:
        scheduler, calls = self.scheduler, self.calls
        while is_needed():
            self.last_progress = time.monotonic()
            if scheduler is None or not scheduler.is_busy:
                with suppress(Empty):
                    calls.get(timeout=_IDLE_SECONDS)()
            for _ in range(calls.qsize()):  # not those that come meanwhile, or no step might follow
                calls.get()()
                self.last_progress = time.monotonic()
            if scheduler is not None and scheduler.is_busy:
                scheduler.step()
