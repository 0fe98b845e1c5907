"""What a search says about itself."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from bitlathe_core.errors import BitlatheError


class Attempt(NamedTuple):
    """A file that was tried, or a place that had none."""

    via: str
    """A variable's name, or "process", "wheel", "conda", "default" or "system"."""
    path: Path | None
    outcome: Literal["loaded", "rejected", "missing"]
    reason: str = ""

    def __str__(self) -> str:
        where = f"{self.path}: " if self.path else ""
        verdict = f"rejected: {self.reason}" if self.outcome == "rejected" else self.reason
        text = f"[{self.via}] {where}{verdict or self.outcome}"
        # A path that is not valid Unicode must not stop the message from being printed.
        return text.encode(errors="backslashreplace").decode()


class LibraryNotFound(BitlatheError):
    """No usable copy of a library was found. The message lists every attempt, and the fix."""

    def __init__(
        self,
        name: str,
        attempts: Sequence[Attempt] = (),
        fix: str = "",
        filenames: Sequence[str] = (),
    ) -> None:
        super().__init__(name, attempts, fix, filenames)  # Pickle rebuilds an error from its args.
        self.name = name
        self.attempts = tuple(attempts)
        self.fix = fix
        self.filenames = tuple(filenames)

    @property
    def absent(self) -> bool:
        """True if there is no such file anywhere; false if one was found, but is unusable."""
        return all(attempt.outcome == "missing" for attempt in self.attempts)

    def __str__(self) -> str:
        verdict = "was not found" if self.absent else "was found, but no copy is usable"
        tried = "".join(f"\n  {attempt}" for attempt in self.attempts)
        wanted = " or ".join(self.filenames) or "a file for this operating system"
        return f"The library {self.name} {verdict}. Looked for {wanted}:{tried}\nFix: {self.fix}"
