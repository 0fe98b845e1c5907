"""Calls in tags, as Qwen 3.5, Qwen3-Coder, Nemotron 3 and Seed write them.

<tool_call>
<function=f>
<parameter=x>
1
</parameter>
</function>
</tool_call>
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from bitlathe._chat.lark import Lark, quoted
from bitlathe._chat.syntaxes.calls import CallSyntax, Found, follows, skip
from bitlathe._chat.tools import Parameter, Tool, Toolbox

# A value may hold its own closing tag, so only a tag that another follows ends it.
_PARAMETER = re.compile(
    r"(?s)\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"
)


class FunctionTags(CallSyntax):
    inner_marks = ("<function=", "</function>", "<parameter=", "</parameter>")
    between = "\n"
    forgets_opener = True

    def __init__(self, opener: str, closer: str) -> None:
        self.opener, self.closer = opener, closer

    def starts(self, tools: Toolbox) -> Iterable[str]:
        return ("<function=",)

    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        tool, at = tools.named_at(text, skip(text, at, "<function="))
        at, arguments = skip(text, at, ">"), {}
        while found := _PARAMETER.match(text, at):
            arguments[found[1]], at = tools.bare_value(tool, found[1], found[2]), found.end()
        return [tools.call(tool.name, arguments)], skip(text, at, "</function>")

    def rule(self, lark: Lark, tool: Tool) -> str:
        def argument(key: str, parameter: Parameter) -> str:
            value = lark.bare_value(tool, parameter, "\n", "</parameter>")
            return rf'{lark.literal("<parameter=")} {key} ">\n" {value} "\n"'

        head, tail = lark.literal("\n<function="), lark.literal("</function>\n")
        return rf'{head} {quoted(tool.name)} ">\n" {lark.keyed_arguments(tool, argument)} {tail}'


class FunctionJson(CallSyntax):
    """Functionary's: <function=f>{"x": 1}</function>"""

    opener, closer = "<function=", "</function>"

    def starts(self, tools: Toolbox) -> Iterable[str]:
        return tools.tools

    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        tool, at = tools.named_at(text, at)
        arguments: object = {}
        at = skip(text, at, ">")
        if not follows(text, at, self.closer):
            arguments, at = json.JSONDecoder().raw_decode(text, skip(text, at))
        return [tools.call(tool.name, arguments)], at

    def rule(self, lark: Lark, tool: Tool) -> str:
        return f"{quoted(tool.name + '>')} {lark.json_arguments(tool)}"
