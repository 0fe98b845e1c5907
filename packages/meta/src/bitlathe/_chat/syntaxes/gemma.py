"""Gemma 4's calls: JSON with bare keys, and with other quotes, in which nothing is escaped.

<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from bitlathe._chat.lark import Lark, quoted
from bitlathe._chat.syntaxes.calls import CallSyntax, Found
from bitlathe._chat.tools import Parameter, Tool, Toolbox

_QUOTE = '<|"|>'
_PART = re.compile(
    r'(?s)<\|"\|>(?P<string>.*?)<\|"\|>|"(?:\\.|[^"\\])*"'
    r'|(?<=[{,])\s*(?P<key>[^\s{}\[\],:<"][^{}\[\],:<"]*)(?=:)|None|.'
)


class GemmaCalls(CallSyntax):
    opener, closer = "<|tool_call>", "<tool_call|>"
    inner_marks = (_QUOTE,)

    def starts(self, tools: Toolbox) -> Iterable[str]:
        return ("call:",)

    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        tool, at = tools.named_at(text, at + len("call:"))
        source, depth = [], 0
        for part in _PART.finditer(text, at):
            word = part["string"] if part["key"] is None else part["key"].rstrip()
            source.append({"None": "null"}.get(part[0], part[0]) if word is None else quoted(word))
            depth += (part[0] == "{") - (part[0] == "}")
            if not depth:
                return [tools.call(tool.name, json.loads("".join(source)))], part.end()
        raise ValueError("the call does not end")

    def rule(self, lark: Lark, tool: Tool) -> str:
        """Whatever is more than a string is written in plain JSON, whose schema can be enforced."""

        def argument(key: str, parameter: Parameter) -> str:
            if not parameter.is_bare:
                return f'{key} ":" {lark.json_value(tool, parameter)}'
            quote = lark.literal(_QUOTE)
            values = [f"{quote} {quoted(choice)} {quote}" for choice in parameter.choices]
            if parameter.is_any_string:
                values = [f"{quote} {lark.until(_QUOTE)}"]
            nothing = ['"null"'] * parameter.is_nullable
            return f'{key} ":" {lark.either(values + nothing)}'

        arguments = lark.keyed_arguments(tool, argument, ",", is_sorted=True)
        return f"{quoted('call:' + tool.name + '{')} {arguments} {quoted('}')}"
