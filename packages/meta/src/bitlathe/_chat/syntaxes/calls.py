"""What a syntax of tool calls must tell, and finding its calls in an answer as that arrives."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import accumulate

from bitlathe._chat.answers import Json, Piece, ToolCall
from bitlathe._chat.lark import Lark, quoted
from bitlathe._chat.marks import Marks, plain
from bitlathe._chat.stopping import StopStrings
from bitlathe._chat.tools import MALFORMED, Tool, Toolbox

Found = tuple[list[ToolCall], int]
"""Calls, and where they end."""

_SPACES = re.compile(r"\s*")
_MOST_FAILURES = 64
"""After so many openers that began no call, the rest is text. Each may cost a pass over it."""


class CallSyntax(ABC):
    """Calls stand between an opener and a closer: each by itself, or all of them as one list."""

    opener: str
    closer = ""
    inner_marks: Sequence[str] = ()
    is_list = False
    between = ""
    """What parts one call's closer from the next one's opener."""
    forgets_opener = False
    """Whether some models begin their answer with a call that has no opener."""
    is_one_call_a_message = False
    """Whether its templates refuse or drop a message's second call."""

    @property
    def marks(self) -> list[str]:
        return [mark for mark in (self.opener, self.closer, *self.inner_marks) if mark]

    def may_omit_opener(self, tools: Toolbox) -> bool:
        """A grammar would take such a call for text, and not hold it to its schema."""
        return self.forgets_opener and not tools.is_constrained

    @abstractmethod
    def starts(self, tools: Toolbox) -> Iterable[str]:
        """What may follow an opener. Anything else shows that it was a mere mention."""

    @abstractmethod
    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        """Reads from an opener to its closer, both left out. It raises if that is no call."""

    @abstractmethod
    def rule(self, lark: Lark, tool: Tool) -> str:
        """The grammar of the same stretch; in a list, of one item."""

    def write(self, functions: list[Json]) -> str:
        """Earlier calls, for a template that has no place for them."""
        raise ValueError("this model's chat template has no place for earlier tool calls")

    def call_id(self, given: str) -> str:
        """An id that its templates take."""
        return given

    def grammar(self, lark: Lark, tools: Toolbox, may_have_text: bool) -> str:
        """One or more calls; or any text, and then any calls."""
        call = lark.either(self.rule(lark, tool) for tool in tools.tools.values())
        rest = f"{call} {lark.literal(self.closer)}"
        if self.is_list:
            others = f'(", " {call})*' if tools.is_parallel else ""
            rest = f'"[" {call} {others} {lark.literal("]" + self.closer)}'
        elif tools.is_parallel:
            rest = f"{rest} ({lark.literal(self.between + self.opener)} {rest})*"
            # Some models end the line after their last call. That must not commit them to another.
            rest += f" {quoted(self.between)}?" if self.between else ""
        if not may_have_text:
            return f"{lark.literal(self.opener)} {rest}"
        text = lark.until(self.opener, lark.text, may_spell_it=True)
        return lark.either([lark.text, f"{text} {rest}"])


def skip(text: str, at: int, expected: str = "") -> int:
    """Moves past any spaces, and then past `expected`, which must stand there."""
    at = spaces.end() if (spaces := _SPACES.match(text, at)) else at
    if not text.startswith(expected, at):
        raise ValueError(f"{expected} is missing")
    return at + len(expected)


def follows(text: str, at: int, expected: str) -> bool:
    return text.startswith(expected, skip(text, at))


class CallReader:
    """Passes on an answer's text, and holds back what may be calls until its end."""

    def __init__(self, syntax: CallSyntax, tools: Toolbox, marks: Marks) -> None:
        self._syntax, self._tools = syntax, tools
        self._opener = marks.flagged(syntax.opener)
        self._starts = list(syntax.starts(tools))
        self._may_omit_opener = syntax.may_omit_opener(tools)
        self._held = ""
        self._is_at_start = True
        self._is_holding = False

    def add(self, text: str) -> str:
        self._held += text
        passed = ""
        while not self._is_holding:
            rest = self._held.lstrip()
            has_opener = rest.startswith(self._opener)
            may_call = self._is_at_start or not self._tools.is_exclusive
            if may_call and (has_opener or (self._is_at_start and self._may_omit_opener)):
                body = plain(rest.removeprefix(self._opener)).lstrip()
                self._is_holding = any(body.startswith(start) for start in self._starts)
                if self._is_holding or any(start.startswith(body) for start in self._starts):
                    break
            if not rest or (self._opener.startswith(rest) and not has_opener):
                break
            # Up to the next opener, or what may become one. Spaces before a call belong to it.
            self._is_at_start = False
            first = len(self._held) - len(rest) + 1
            end = len(self._held[: first + len(StopStrings([self._opener]).add(rest[1:]))].rstrip())
            passed, self._held = passed + self._held[:end], self._held[end:]
        return plain(passed)

    def finish(self) -> list[Piece]:
        """What is not a call of a given tool stays text."""
        if not self._is_holding:
            return [Piece(plain(self._held))]
        text, opener = plain(self._held), self._syntax.opener
        *parts, _ = self._held.split(self._opener)
        ends = list(accumulate(len(plain(part)) + len(opener) for part in parts))
        places = [(end - len(opener), end) for end in ends]
        if not self._held.lstrip().startswith(self._opener):
            places.insert(0, (0, 0))
        pieces: list[Piece] = []
        done = failures = 0
        for start, body in places:
            if start < done or failures == _MOST_FAILURES:
                continue
            try:
                calls, end = self._syntax.read(text, skip(text, body), self._tools)
            except MALFORMED:
                failures += 1
                continue
            pieces += [Piece(text[done:start].rstrip()), *(Piece(tool_call=it) for it in calls)]
            done = skip(text, end)
            if text.startswith(self._syntax.closer, done):
                done = skip(text, done + len(self._syntax.closer))
        return [*pieces, Piece(text[done:])]
