"""Telling a model's tool calls from the rest of its answer, as that arrives."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from bitlathe._chat.stopping import StopStrings
from bitlathe._chat.tool_syntax import MARKERS, OPENERS, read_calls

_BARE_CALL = re.compile(r"\s*(\{|\[[\w.-]+\()")
_UNDECIDED_START = re.compile(r"\s*(\[[\w.-]*)?")
# Python's parser raises MemoryError at deep nesting.
_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(SyntaxError, RecursionError, MemoryError),
)


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


class ToolCallReader(ABC):
    """Passes on an answer's text, and holds back what may be calls until its end."""

    def __init__(self, tools: list[Any]) -> None:
        self._functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._held = ""

    @abstractmethod
    def add(self, text: str) -> str: ...

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls. What is not a call of a given tool stays text."""
        try:
            calls, text = self._read()
            return text, [self._checked(call) for call in calls]
        except _MALFORMED:
            return self._held, []

    @abstractmethod
    def _read(self) -> tuple[list[Any], str]: ...

    def _checked(self, call: Any) -> ToolCall:
        name = self._functions[call["name"]]["name"]
        arguments = call.get("arguments") or call.get("parameters") or call.get("args") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise TypeError("the arguments are not an object")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # an escape may have made half of a surrogate pair
        return ToolCall(name, text)


class _BySyntax(ToolCallReader):
    def __init__(self, tools: list[Any]) -> None:
        super().__init__(tools)
        self._opener = StopStrings(OPENERS)
        self._has_begun = False

    def add(self, text: str) -> str:
        if not self._has_begun:
            self._held = text = self._held + text
            if _UNDECIDED_START.fullmatch(text):
                return ""
            self._has_begun, self._opener.found = True, bool(_BARE_CALL.match(text))
        text = self._opener.add(text)
        self._held = self._opener.held
        return text

    def _read(self) -> tuple[list[Any], str]:
        return read_calls(self._held, self._functions)


class _ByResponseTemplate(ToolCallReader):
    def __init__(self, tokenizer: Any, tools: list[Any], prompt: list[int]) -> None:
        super().__init__(tools)
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=tools)

    def add(self, text: str) -> str:
        self._held += text
        try:
            parts = [] if self._parser is None else _content(self._parser.feed(text))
        except _MALFORMED:
            self._parser, parts = None, []
        if parts:
            self._held = self._held.rpartition(parts[-1])[2]
        return "".join(parts)

    def _read(self) -> tuple[list[Any], str]:
        if self._parser is None:
            return [], self._held
        message, events = self._parser.finalize()
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        return calls, "".join(_content(events))


def _content(events: list[Any]) -> list[str]:
    chunks = (event for event in events if event["type"] == "region_chunk")
    return [chunk["text"] for chunk in chunks if chunk["field"] == "content" and chunk["text"]]


def make_reader(tokenizer: Any, tools: list[Any], prompt: list[int]) -> ToolCallReader:
    """A tokenizer's `response_template` says how its model writes calls."""
    if _has_response_template(tokenizer):
        return _ByResponseTemplate(tokenizer, tools, prompt)
    return _BySyntax(tools)


def check_takes_tools(tokenizer: Any, tools: list[Any]) -> None:
    if not re.search(r"\btools\b", tokenizer.get_chat_template(tools=tools)):
        raise ValueError("this model's chat template has no place for tools; leave them out")


def marker_tokens(tokenizer: Any) -> set[int]:
    """The added tokens that calls may be written with."""
    added = tokenizer.added_tokens_decoder
    if _has_response_template(tokenizer):
        return set(added)
    return {token for token in added if added[token].content in MARKERS}


def _has_response_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "response_template", None))
