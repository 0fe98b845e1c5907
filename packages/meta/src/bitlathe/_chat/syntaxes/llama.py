"""Llama's calls, which are the whole answer and seldom have an opener.

{"name": "f", "parameters": {"x": 1}}    or    [f(x=1)]
"""

from __future__ import annotations

from collections.abc import Iterable

from bitlathe._chat.lark import Lark
from bitlathe._chat.syntaxes.calls import Found
from bitlathe._chat.syntaxes.json_calls import JsonCalls
from bitlathe._chat.syntaxes.python_calls import read_list
from bitlathe._chat.tools import Toolbox


class LlamaCalls(JsonCalls):
    key = "parameters"
    is_one_call_a_message = True

    def __init__(self, opener: str = "<|python_tag|>", closer: str = "") -> None:
        super().__init__(opener)
        self.closer = closer

    def may_omit_opener(self, tools: Toolbox) -> bool:
        return True

    def starts(self, tools: Toolbox) -> Iterable[str]:
        return ["{"] if tools.is_constrained else ["{", *(f"[{name}(" for name in tools.tools)]

    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        if text.startswith("[", at):
            return read_list(text, at, tools)
        return super().read(text, at, tools)

    def grammar(self, lark: Lark, tools: Toolbox, may_have_text: bool) -> str:
        call = lark.either(self.rule(lark, tool) for tool in tools.tools.values())
        call = f"({lark.literal(self.opener)})? {call}"
        text = lark.terminal(lark.text + r" & /\s*[^\s{](?s:.*)/")
        return lark.either([call, text]) if may_have_text else call
