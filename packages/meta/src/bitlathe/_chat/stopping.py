"""Finding a stop string in text that arrives in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class StopStrings:
    """Passes on the text before the first stop string, and holds back what may begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = [string for string in strings if string]
        self.found: str | None = None
        self.held = ""
        """Once a string is found, the text from its start on."""

    def add(self, text: str) -> str:
        text = self.held + text
        if self.found:
            self.held = text
            return ""
        if places := [(at, it) for it in self._strings if (at := text.find(it)) >= 0]:
            end, self.found = min(places)
        else:
            end = min((_unfinished(string, text) for string in self._strings), default=len(text))
        self.held = text[end:]
        return text[:end]


def _unfinished(string: str, text: str) -> int:
    """Where the text ends in a beginning of the string, or else the text's length."""
    place = text.find(string[0], max(0, len(text) - len(string)))
    while place >= 0 and not string.startswith(text[place:]):
        place = text.find(string[0], place + 1)
    return len(text) if place < 0 else place
