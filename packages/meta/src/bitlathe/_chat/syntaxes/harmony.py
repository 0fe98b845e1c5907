"""gpt-oss's Harmony: an answer is several messages, each with a channel and perhaps a recipient.

<|channel|>analysis<|message|>A thought.<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}
<|start|>assistant<|channel|>final<|message|>Text.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

from bitlathe._chat.answers import Json, Piece
from bitlathe._chat.lark import Lark
from bitlathe._chat.marks import Marks, plain
from bitlathe._chat.stopping import StopStrings
from bitlathe._chat.syntaxes.calls import CallSyntax, Found, skip
from bitlathe._chat.syntaxes.dialect import Dialect, Parser, Start, Thought
from bitlathe._chat.tools import MALFORMED, Tool, Toolbox

_MESSAGE, _END, _NEXT = "<|message|>", "<|end|>", "<|end|><|start|>assistant"
_RECIPIENT = re.compile(r"\bto=(\S+?)(?=\s|<\||$)")


class _Calls(CallSyntax):
    opener = " to=functions."
    inner_marks = ("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, _END)
    is_one_call_a_message = True

    def starts(self, tools: Toolbox) -> Iterable[str]:
        return tools.tools

    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        tool, at = tools.named_at(text, at)
        body = skip(text, at, _MESSAGE)
        return [tools.call(tool.name, json.loads(text[body:] or "{}"))], len(text)

    def rule(self, lark: Lark, tool: Tool) -> str:
        recipient, channel = self.opener + tool.name, "<|channel|>commentary"
        header = lark.either(map(lark.literal, (channel + recipient, recipient + channel)))
        kind = f'" "? ({lark.literal("<|constrain|>")})? "json"?'
        return f"{header} {kind} {lark.literal(_MESSAGE)} {lark.json_arguments(tool)}"


class Harmony(Dialect):
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        super().__init__(Thought("<|channel|>analysis", _END), _Calls(), True, added_tokens)
        self.thought_marks = []  # its template refuses them in an earlier answer

    def shown_marks(self, tools: Toolbox | None) -> dict[int, str]:
        return {token: mark for mark, token in self.marks.tokens.items()}

    def for_template(self, message: Json) -> Json:
        """Its template takes either a thought or text before a call."""
        if not ("tool_calls" in message and "reasoning_content" in message and message["content"]):
            return message
        thought = f"{message['reasoning_content']}\n\n{message['content']}"
        return message | {"content": "", "reasoning_content": thought}

    def start(self, prompt: str, continued: Json | None) -> Start:
        if continued is None:
            return Start.BEFORE_THOUGHT
        return Start.IN_TEXT if continued["content"] else Start.IN_THOUGHT

    def parser(self, start: Start, tools: Toolbox | None, prompt: list[int]) -> Parser:
        return _Parser(self.calls, self.marks, start, tools)

    def grammar(self, lark: Lark, start: Start, text: str | None, tools: Toolbox | None) -> str:
        def message(channel: str) -> str:
            return lark.literal(f"<|channel|>{channel}{_MESSAGE}")

        if start is Start.IN_TEXT:
            return text or lark.text
        rest = f"{lark.until(_END, may_spell_it=True)} {lark.literal(_NEXT.removeprefix(_END))}"
        answers = [] if tools and tools.is_required else [f"{message('final')} {text or lark.text}"]
        if tools:
            preamble = "" if tools.is_exclusive else f"({message('commentary')} {rest})?"
            call = lark.either(self.calls.rule(lark, tool) for tool in tools.tools.values())
            answers.append(f"{preamble} {call}")
        thought = rest if start is Start.IN_THOUGHT else f"({message('analysis')} {rest})?"
        return f"{thought} {lark.either(answers)}"


class _Parser:
    def __init__(
        self, syntax: CallSyntax, marks: Marks, start: Start, tools: Toolbox | None
    ) -> None:
        self._syntax, self._marks, self._tools = syntax, marks, tools
        headers = {Start.IN_THOUGHT: "<|channel|>analysis", Start.IN_TEXT: "<|channel|>final"}
        self._held = ""
        self._enter(headers.get(start))

    def _enter(self, header: str | None) -> None:
        """Begins a message's body, or with None its header."""
        self._is_in_header = header is None
        self._end = StopStrings([self._marks.flagged(_MESSAGE if header is None else _END)])
        found = _RECIPIENT.search(header or "")
        recipient = found[1] if found and found[1] != "assistant" else ""
        self._function = recipient.removeprefix("functions.") if "functions." in recipient else None
        # What goes to a tool of its training, such as a browser, is no answer either.
        is_private = bool(recipient) or "<|channel|>analysis" in (header or "")
        self.is_thinking = is_private and self._function is None

    def add(self, text: str) -> list[Piece]:
        pieces = []
        while True:
            passed = plain(self._end.add(text))
            if self._is_in_header or self._function is not None:
                self._held += passed
            else:
                pieces.append(Piece(reasoning=passed) if self.is_thinking else Piece(passed))
            if self._end.found is None:
                return pieces
            text, held, self._held = self._end.held.removeprefix(self._end.found), self._held, ""
            pieces += self._call(held)
            self._enter(held if self._is_in_header else None)

    def finish(self) -> list[Piece]:
        rest = self._held + plain(self._end.held)
        if self._is_in_header:  # a model that wrote no header at all has still answered
            return [] if "<|" in rest else [Piece(rest)]
        return self._call(rest) or [Piece(reasoning=rest) if self.is_thinking else Piece(rest)]

    def _call(self, body: str) -> list[Piece]:
        if self._function is None:
            return []
        try:
            calls, _ = self._syntax.read(
                self._function + _MESSAGE + body, 0, self._tools or Toolbox({})
            )
        except MALFORMED:
            return [Piece(body)]
        return [Piece(tool_call=call) for call in calls]
