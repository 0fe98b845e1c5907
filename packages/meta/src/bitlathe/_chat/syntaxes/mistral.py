"""Mistral's calls, in the newer and the older form.

[TOOL_CALLS]f[ARGS]{"x": 1}    or    [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable

from bitlathe._chat.lark import Lark, quoted
from bitlathe._chat.syntaxes.calls import Found, skip
from bitlathe._chat.syntaxes.json_calls import JsonCalls
from bitlathe._chat.tools import Tool, Toolbox

_ID = "[A-Za-z0-9]{9}"
_CALL_ID = re.compile(r"\[CALL_ID\]\w*")


class MistralCalls(JsonCalls):
    inner_marks = ("[CALL_ID]", "[ARGS]")
    between = ""
    forgets_opener = False
    after_arguments = f'/, "id": "{_ID}"/?'

    def __init__(self, is_list: bool = False, has_ids: bool = False) -> None:
        super().__init__("[TOOL_CALLS]", is_list=is_list)
        self._has_ids = has_ids

    def starts(self, tools: Toolbox) -> Iterable[str]:
        return ["[", *tools.tools]

    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        if text.startswith("[", at):
            return super().read(text, at, tools)
        tool, at = tools.named_at(text, at)
        at = found.end() if (found := _CALL_ID.match(text, at)) else at
        arguments, at = json.JSONDecoder().raw_decode(text, skip(text, skip(text, at, "[ARGS]")))
        return [tools.call(tool.name, arguments)], at

    def rule(self, lark: Lark, tool: Tool) -> str:
        if self.is_list:
            return super().rule(lark, tool)
        own_id = f"({lark.literal('[CALL_ID]')} /{_ID}/)?" if self._has_ids else ""
        return f"{quoted(tool.name)} {own_id} {lark.literal('[ARGS]')} {lark.json_arguments(tool)}"

    def call_id(self, given: str) -> str:
        return given if re.fullmatch(_ID, given) else hashlib.sha256(given.encode()).hexdigest()[:9]
