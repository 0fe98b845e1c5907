"""Calls as a Python list, as LFM2 writes them. The text is parsed, and never run.

<|tool_call_start|>[get-docs(from="a", pages=[1, 2]), f()]<|tool_call_end|>
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from bitlathe._chat.answers import Json, ToolCall
from bitlathe._chat.lark import Lark, quoted
from bitlathe._chat.syntaxes.calls import CallSyntax, Found, follows, skip
from bitlathe._chat.tools import Parameter, Tool, Toolbox

_KEY = re.compile(r"\s*([^=(),\n]+?)\s*=\s*")
_PART = re.compile(r"""(?s)(\"\"\"|'''|"|')(?:\\.|(?!\1)[^\\])*\1|\w+|.""")
_JSON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_SINGLY_QUOTED = r"""/'([^'\\\x00-\x1f]|[\t\n]|\\[\\'"nrt])*'/"""


class PythonCalls(CallSyntax):
    is_list = True

    def __init__(self, opener: str, closer: str) -> None:
        self.opener, self.closer = opener, closer

    def starts(self, tools: Toolbox) -> Iterable[str]:
        return ("[",)

    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        return read_list(text, at, tools)

    def rule(self, lark: Lark, tool: Tool) -> str:
        def argument(key: str, parameter: Parameter) -> str:
            value = lark.either([lark.json_value(tool, parameter), *_in_python(parameter)])
            return f'{key} "=" {value}'

        return f'{quoted(tool.name + "(")} {lark.keyed_arguments(tool, argument, ", ")} ")"'

    def write(self, functions: list[Json]) -> str:
        def call(name: str, arguments: Json) -> str:
            pairs = (f"{key}={json.dumps(it, ensure_ascii=False)}" for key, it in arguments.items())
            return f"{name}({', '.join(pairs)})"

        return f"{self.opener}[{', '.join(call(**each) for each in functions)}]{self.closer}"


def _in_python(parameter: Parameter) -> list[str]:
    """The grammars of its simple values. Any other is JSON, whose schema can be enforced."""
    if parameter.is_any_boolean:
        return ['"True"', '"False"']
    if not parameter.is_bare:
        return []
    strings = [quoted(repr(choice)) for choice in parameter.choices]
    nothing = ['"None"'] * parameter.is_nullable
    return [_SINGLY_QUOTED, *nothing] if parameter.is_any_string else strings + nothing


def read_list(text: str, at: int, tools: Toolbox) -> Found:
    """Names and keys need not be Python's: they may hold a dash, or be a keyword."""
    calls: list[ToolCall] = []
    while not calls or not follows(text, at, "]"):
        tool, at = tools.named_at(text, skip(text, skip(text, at, "," if calls else "[")))
        at, arguments = skip(text, at, "("), {}
        while not follows(text, at, ")"):
            if not (key := _KEY.match(text, at)):
                raise ValueError("an argument has no name")
            arguments[key[1]], at = _literal(text, key.end())
            at = at if follows(text, at, ")") else skip(text, at, ",")
        calls.append(tools.call(tool.name, arguments))
        at = skip(text, at, ")")
    return calls, skip(text, at, "]")


def _literal(text: str, at: int) -> tuple[Any, int]:
    """A value in JSON or in Python, and where it ends."""
    with suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(text, at)
        if follows(text, end, ",") or follows(text, end, ")"):
            return value, end
    source: list[str] = []
    depth = 0
    for part in _PART.finditer(text, at):
        if not depth and part[0] in (",", ")"):
            return ast.literal_eval("".join(source).strip()), part.start()
        depth += (part[0] in ("(", "[", "{")) - (part[0] in (")", "]", "}"))
        # Templates put a line's end in quotes as it is.
        word = re.sub(r"(?s)\\.|\n", _escaped, part[0]) if part[1] else part[0]
        source.append(_JSON_CONSTANTS.get(word, word))
    raise ValueError("the call does not end")


def _escaped(found: re.Match[str]) -> str:
    return r"\n" if found[0] == "\n" else found[0]
