"""Telling a syntax's mark, such as `</think>`, from text that only spells it.

A model that quotes a file copies such text as ordinary tokens, and means nothing by it. So where
the vocabulary has a token for a mark, only that token counts. Parsers get it with a flag in front.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

FLAG = "\ud800"
"""Half of a surrogate pair, which no decoded text holds."""


class Marks:
    def __init__(self, marks: Iterable[str], added_tokens: Mapping[str, int]) -> None:
        self.tokens = {mark: added_tokens[mark] for mark in marks if mark in added_tokens}
        longest_first = sorted(self.tokens, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """The marks that are tokens, and the text between them."""
        return [part for part in self._pattern.split(text) if part]

    def flagged(self, text: str) -> str:
        """As a parser will see it."""
        return self._pattern.sub(rf"{FLAG}\1", text)


def plain(text: str) -> str:
    return text.replace(FLAG, "")
