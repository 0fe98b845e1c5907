"""What commands print: results on stdout, and notes and progress on stderr."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from bitlathe._base import progress

_SECONDS_BETWEEN_LINES = 5


def write(text: str, errors: str = "replace") -> None:
    """Prints to stdout at once. `errors` says what stands for a character that it cannot hold."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, errors).decode(encoding), end="", flush=True)


def printable(text: str) -> str:
    """Without the control characters, by which a model's text could command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def listening(listener: Callable[[str, int, int], None]) -> Iterator[None]:
    token = progress.listener.set(listener)
    try:
        yield
    finally:
        progress.listener.reset(token)


def in_lines() -> Callable[[str, int, int], None]:
    """A listener for a pipe or a log, which is silent about a stage that is soon over."""
    started = printed = time.monotonic()

    def show(stage: str, done: int, total: int) -> None:
        nonlocal started, printed
        now = time.monotonic()
        if not done:
            started = printed = now
        elif done < total and now - printed >= _SECONDS_BETWEEN_LINES:
            printed = now
            note(f"{stage}: {_left(now - started, done, total)}")

    return show


def _left(seconds: float, done: int, total: int) -> str:
    minutes, seconds = divmod(round(seconds * (total - done) / done), 60)
    return f"{done}/{total}, {minutes}:{seconds:02} left"


@contextmanager
def working(description: str) -> Iterator[None]:
    """One bar on a terminal, which follows transformers' loops too; elsewhere, lines."""
    from transformers.utils import logging

    console = Console(stderr=True)
    if not console.is_terminal:
        note(f"{description}...")
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(description, total=None)

    def show(stage: str, done: int, total: int) -> None:
        bar.update(task, description=stage, completed=done, total=total, refresh=done == total)

    def follow(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_ours = args and kwargs.get("desc") == "Loading weights"
        return progress.track(description, args[0]) if is_ours else factory(*args, **kwargs)

    previous = logging.set_tqdm_hook(follow)
    try:
        with bar, listening(in_lines() if bar.disable else show):
            yield
    finally:
        logging.set_tqdm_hook(previous)


@contextmanager
def showing_progress() -> Iterator[None]:
    """A bar for each stage on a terminal; elsewhere, a line now and then."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[left]}")
    bar = Progress(*columns, console=console, disable=not console.is_terminal)
    started = printed = 0.0

    def show(stage: str, done: int, total: int) -> None:
        nonlocal started, printed
        now = time.monotonic()
        if not done:
            started = printed = now
            bar.add_task(stage, total=total, left="")
            if bar.disable:
                note(f"{stage}...")
            return
        left = _left(now - started, done, total)
        bar.update(bar.task_ids[-1], completed=done, left=left if done < total else "done")
        if bar.disable and done < total and (done == 1 or now - printed >= _SECONDS_BETWEEN_LINES):
            printed = now
            note(f"{stage}: {left}")

    with bar, listening(show):
        yield
