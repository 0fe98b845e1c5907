"""Matches files against the names that a spec asks for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from bitlathe_core._loader import systems
from bitlathe_core._loader.spec import LibrarySpec


class Names:
    """A spec's file names on this system, best first."""

    def __init__(self, spec: LibrarySpec) -> None:
        system = systems.current()
        names = spec.filenames or [name.format(spec.name) for name in system.filenames]
        self.patterns = [name for name in names if not re.search(system.foreign, name.lower())]
        self._fold = str.lower if system is systems.WINDOWS else str
        self.stems = tuple({re.split(r"[-_.*?\[]", name.lower())[0] for name in self.patterns})
        """Every match, and every other version of one, starts with one of these in lower case."""

    def __str__(self) -> str:
        return " or ".join(self.patterns)

    def may_match(self, filename: str) -> bool:
        return filename.lower().startswith(self.stems)

    def rank(self, filename: str) -> int | None:
        """The index of the first pattern that matches, if any does."""
        for index, pattern in enumerate(self.patterns):
            if fnmatchcase(self._fold(filename), self._fold(pattern)):
                return index
        return None

    def is_other_version(self, filename: str) -> bool:
        """Whether a name that does not match differs from one that would only in its version."""
        return self._unversioned(filename) in map(self._unversioned, self.patterns)

    def _unversioned(self, filename: str) -> str:
        return re.sub(r"[-_.](\d+|\*)(?=\.|_|$)", "", self._fold(filename))


def newest_first(names: Iterable[str]) -> list[str]:
    """Sorts by the numbers in the names, so that 10 comes before 9."""
    return sorted(
        names, key=lambda name: ([int(n) for n in re.findall(r"\d+", name)], name), reverse=True
    )
