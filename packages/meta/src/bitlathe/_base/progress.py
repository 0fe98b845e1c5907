"""How long jobs tell the command line where they are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("listener", default=None)
"""Called with the name of a stage, the steps that are done, and the steps in all."""


def track(stage: str, items: Collection[Item]) -> Iterator[Item]:
    tell = listener.get() or (lambda *_: None)
    for done, item in enumerate(items):
        tell(stage, done, len(items))
        yield item
    tell(stage, len(items), len(items))
