"""How one model writes an answer: perhaps a thought between two marks, then text and tool calls."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple, Protocol

from bitlathe._chat.answers import Json, Piece
from bitlathe._chat.lark import Lark
from bitlathe._chat.marks import Marks, plain
from bitlathe._chat.stopping import StopStrings
from bitlathe._chat.syntaxes.calls import CallReader, CallSyntax
from bitlathe._chat.tools import Toolbox


class Thought(NamedTuple):
    opener: str
    closer: str
    label: str = ""
    """A word that follows the opener."""
    is_content_part: bool = False
    """Whether templates take an earlier thought as a part of the content, and not as a field."""


class Start(Enum):
    """Where the prompt leaves the model."""

    BEFORE_THOUGHT = auto()
    IN_THOUGHT = auto()
    AFTER_THOUGHT = auto()
    IN_TEXT = auto()


class Parser(Protocol):
    """It gets an answer's text as that arrives. Its pieces may be empty."""

    @property
    def is_thinking(self) -> bool: ...

    def add(self, text: str) -> list[Piece]: ...

    def finish(self) -> list[Piece]: ...


class Dialect:
    """`has_tools` is whether the template describes tools itself."""

    def __init__(
        self,
        thought: Thought | None,
        calls: CallSyntax,
        has_tools: bool,
        added_tokens: Mapping[str, int],
    ) -> None:
        self.thought, self.calls, self.has_tools = thought, calls, has_tools
        self.thought_marks = [thought.opener, thought.closer] if thought else []
        self.marks = Marks([*self.thought_marks, *calls.marks], added_tokens)

    def shown_marks(self, tools: Toolbox | None) -> dict[int, str]:
        """The tokens that its parser must see."""
        tokens = self.marks.tokens.items()
        return {token: mark for mark, token in tokens if tools or mark in self.thought_marks}

    def for_template(self, message: Json) -> Json:
        """An earlier answer, as its templates take it."""
        reasoning = message.get("reasoning_content")
        if not (reasoning and self.thought and self.thought.is_content_part):
            return message
        thought = self.thought.opener + reasoning + self.thought.closer
        return message | {"content": thought + message["content"]}

    def start(self, prompt: str, continued: Json | None) -> Start:
        """`continued` is the message that the prompt leaves unfinished, if any."""
        if self.thought is None:
            return Start.IN_TEXT
        opener, closer = self.thought.opener + self.thought.label, self.thought.closer
        if continued is not None:
            text = continued["content"]
            is_open = text.lstrip().startswith(opener) and closer not in text
            return Start.IN_THOUGHT if is_open or not text else Start.IN_TEXT
        if prompt.rstrip().endswith(opener):
            return Start.IN_THOUGHT
        return Start.AFTER_THOUGHT if prompt.rstrip().endswith(closer) else Start.BEFORE_THOUGHT

    def parser(self, start: Start, tools: Toolbox | None, prompt: list[int]) -> Parser:
        reader = CallReader(self.calls, tools, self.marks) if tools else None
        return TagParser(self.thought, self.marks, start, reader)

    def grammar(self, lark: Lark, start: Start, text: str | None, tools: Toolbox | None) -> str:
        """`text` is the grammar of an answer that calls nothing, or None for any text."""
        opener = ""
        if self.thought and start is Start.BEFORE_THOUGHT:
            opener = lark.opening(self.thought.opener + self.thought.label)
        if tools is None:
            answer = text or lark.text
        else:
            answer = self.calls.grammar(lark, tools, not tools.is_exclusive)
            answer = lark.either([text, answer]) if text and not tools.is_required else answer
        if self.thought is None or start in (Start.AFTER_THOUGHT, Start.IN_TEXT):
            return answer
        rest = rf"{lark.until(self.thought.closer, may_spell_it=True)} /\n{{1,2}}/?"
        return f"({opener} {rest})? {answer}" if opener else f"{rest} {answer}"


class TagParser:
    """A thought counts only at the start of an answer. No call in it is ever read."""

    def __init__(
        self, thought: Thought | None, marks: Marks, start: Start, calls: CallReader | None
    ) -> None:
        self._state, self._calls = start, calls
        self._opener = marks.flagged(thought.opener + thought.label) if thought else ""
        self._closer = StopStrings([marks.flagged(thought.closer)] if thought else [])
        self._held = ""
        self._has_thought = False

    @property
    def is_thinking(self) -> bool:
        return self._state is Start.IN_THOUGHT

    def add(self, text: str) -> list[Piece]:
        pieces = []
        if self._state is Start.BEFORE_THOUGHT:
            text, self._held = self._held + text, ""
            if text.lstrip().startswith(self._opener):
                self._state, text = Start.IN_THOUGHT, text.lstrip().removeprefix(self._opener)
            elif self._opener.startswith(text.lstrip()):
                self._held = text
                return []
            else:
                self._state = Start.IN_TEXT
        if self._state is Start.IN_THOUGHT:
            pieces.append(self._reasoning(self._closer.add(text)))
            if self._closer.found is None:
                return pieces
            self._state, self._held = Start.AFTER_THOUGHT, ""
            text = self._closer.held.removeprefix(self._closer.found)
        if self._state is Start.AFTER_THOUGHT:
            if not (text := text.lstrip("\n")):
                return pieces
            self._state = Start.IN_TEXT
        return [*pieces, Piece(self._calls.add(text) if self._calls else plain(text))]

    def finish(self) -> list[Piece]:
        if self.is_thinking:
            return [self._reasoning(self._closer.held)]
        return [Piece(plain(self._held)), *(self._calls.finish() if self._calls else ())]

    def _reasoning(self, text: str) -> Piece:
        """Without the line ends at its start and its end, which belong to the marks."""
        text = self._held + plain(text) if self._has_thought else plain(text).lstrip("\n")
        shown = text.rstrip("\n")
        self._held, self._has_thought = text[len(shown) :], self._has_thought or bool(shown)
        return Piece(reasoning=shown)
