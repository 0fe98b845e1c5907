"""GLM's calls.

<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from bitlathe._chat.lark import Lark, quoted
from bitlathe._chat.syntaxes.calls import CallSyntax, Found, skip
from bitlathe._chat.tools import Parameter, Tool, Toolbox

_ARGUMENT = re.compile(
    r"(?s)\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    r"(?=\s*(?:<arg_key>|</tool_call>))"
)


class GlmCalls(CallSyntax):
    """Before GLM 4.7, a line ends after the name and after each tag."""

    opener, closer = "<tool_call>", "</tool_call>"
    inner_marks = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def __init__(self, space: str) -> None:
        self.between = space

    def starts(self, tools: Toolbox) -> Iterable[str]:
        return tools.tools

    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        tool, at = tools.named_at(text, at)
        arguments = {}
        while found := _ARGUMENT.match(text, at):
            arguments[found[1]], at = tools.bare_value(tool, found[1], found[2]), found.end()
        skip(text, at, self.closer)
        return [tools.call(tool.name, arguments)], at

    def rule(self, lark: Lark, tool: Tool) -> str:
        space = self.between

        def argument(key: str, parameter: Parameter) -> str:
            middle = lark.literal(f"</arg_key>{space}<arg_value>")
            value = lark.bare_value(tool, parameter, "", "</arg_value>")
            return f"{lark.literal('<arg_key>')} {key} {middle} {value} {quoted(space)}"

        return f"{quoted(tool.name + space)} {lark.keyed_arguments(tool, argument)}"
