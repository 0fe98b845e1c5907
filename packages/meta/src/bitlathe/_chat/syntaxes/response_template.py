"""A syntax that we do not know, but that the tokenizer's `response_template` describes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from bitlathe._chat.answers import Json, Piece
from bitlathe._chat.lark import Lark
from bitlathe._chat.marks import Marks, plain
from bitlathe._chat.syntaxes.dialect import Dialect, Parser, Start
from bitlathe._chat.tools import MALFORMED, Toolbox

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REASONING = ("reasoning_content", "thinking", "reasoning")


class Described(Dialect):
    """`known` is the dialect that the chat template's text suggests."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, known: Dialect) -> None:
        added = tokenizer.get_added_vocab()
        super().__init__(known.thought, known.calls, True, added)
        self._tokenizer, self._added = tokenizer, Marks(added, added)

    def shown_marks(self, tools: Toolbox | None) -> dict[int, str]:
        if tools is None:
            return super().shown_marks(tools)
        return {token: mark for mark, token in self._added.tokens.items()}

    def parser(self, start: Start, tools: Toolbox | None, prompt: list[int]) -> Parser:
        if tools is None:
            return super().parser(start, tools, prompt)
        return _Parser(self._tokenizer, tools, prompt)

    def grammar(self, lark: Lark, start: Start, text: str | None, tools: Toolbox | None) -> str:
        if tools is not None:
            raise ValueError(
                "there is no grammar for this model's tool calls, so a tool cannot be strict, "
                "forced, or offered beside a response format"
            )
        return super().grammar(lark, start, text, tools)


class _Parser:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, tools: Toolbox, prompt: list[int]
    ) -> None:
        offered: list[Any] = [
            {"type": "function", "function": it.function} for it in tools.tools.values()
        ]
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=offered)
        self._tools = tools
        self._held = ""
        """All since the last piece, which stays text if it is malformed."""
        self._has_failed = self.is_thinking = False

    def add(self, text: str) -> list[Piece]:
        self._held += plain(text)
        try:
            pieces = [] if self._has_failed else self._pieces(self._parser.feed(plain(text)))
        except MALFORMED:
            self._has_failed, pieces = True, []
        if pieces:
            self._held = self._held.rpartition(pieces[-1].text or pieces[-1].reasoning)[2]
        return pieces

    def finish(self) -> list[Piece]:
        if self._has_failed:
            return [Piece(self._held)]
        try:
            message, events = self._parser.finalize()
            found = [call.get("function", call) for call in message.get("tool_calls") or ()]
            calls = [self._tools.call(it["name"], it.get("arguments") or {}) for it in found]
        except MALFORMED:
            return [Piece(self._held)]
        return [*self._pieces(events), *(Piece(tool_call=call) for call in calls)]

    def _pieces(self, events: Iterable[Json]) -> list[Piece]:
        pieces = []
        for event in events:
            self.is_thinking = event["field"] in _REASONING and event["type"] != "region_close"
            if event["type"] == "region_chunk" and event["text"]:
                if self.is_thinking:
                    pieces.append(Piece(reasoning=event["text"]))
                elif event["field"] == "content":
                    pieces.append(Piece(event["text"]))
        return pieces
