"""What a model says: a whole answer, and the pieces in which it comes."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bitlathe._engine.sequence import Finish

Json = dict[str, Any]


def _new_id() -> str:
    """Some templates take only ids of nine letters and digits."""
    return secrets.token_hex(5)[:9]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Json
    id: str = field(default_factory=_new_id, compare=False)


class Piece(NamedTuple):
    """The next part of an answer. Exactly one of its fields is set."""

    text: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list, repr=False)
    """All that the model generated, with its reasoning and its end token."""
    finish: Finish | None = None
    """None until the answer is whole."""
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def message(self) -> Json:
        """The answer as the next message of its conversation."""
        message: Json = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message
