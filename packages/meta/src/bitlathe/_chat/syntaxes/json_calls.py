"""A call as a JSON object. Hermes, Qwen 2.5 and 3, Granite and many others write it so.

<tool_call>
{"name": "f", "arguments": {"x": 1}}
</tool_call>
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from bitlathe._chat.answers import Json
from bitlathe._chat.lark import Lark, quoted
from bitlathe._chat.syntaxes.calls import CallSyntax, Found, follows, skip
from bitlathe._chat.tools import Tool, Toolbox

_KEYS = ("arguments", "parameters", "args")


class JsonCalls(CallSyntax):
    between = "\n"
    forgets_opener = True
    key = "arguments"
    after_arguments = ""
    """The grammar of any further fields."""

    def __init__(self, opener: str, closer: str = "", is_list: bool = False) -> None:
        self.opener, self.closer, self.is_list = opener, closer, is_list
        self._space = "\n" if closer and not is_list else ""

    def starts(self, tools: Toolbox) -> Iterable[str]:
        return "{", "[{", "[ ", "[\n"

    def read(self, text: str, at: int, tools: Toolbox) -> Found:
        objects: list[Json] = []
        while not objects or follows(text, at, "{"):
            value, at = json.JSONDecoder().raw_decode(text, skip(text, at))
            objects += value if isinstance(value, list) and value else [value]
            at = skip(text, at, ";" if follows(text, at, ";") else "")
        if any(each.keys() - {"name", "id", "type", *_KEYS} for each in objects):
            raise ValueError("it is some other JSON")
        given: list[Any] = [
            next((each[key] for key in _KEYS if each.get(key)), {}) for each in objects
        ]
        return [tools.call(each["name"], it) for each, it in zip(objects, given, strict=True)], at

    def rule(self, lark: Lark, tool: Tool) -> str:
        name = json.dumps(tool.name, ensure_ascii=False)
        # In JSON's own lexemes. A longer one would shut out an answer in JSON that begins alike.
        parts = [self._space, "{", '"name"', ":", " ", name, ",", " ", f'"{self.key}"', ":", " "]
        head = " ".join(map(quoted, filter(None, parts)))
        tail = f"{self.after_arguments} {quoted('}' + self._space)}"
        return f"{head} {lark.json_arguments(tool)} {tail}"

    def write(self, functions: list[Json]) -> str:
        items = [json.dumps(each, ensure_ascii=False) for each in functions]
        items = [f"[{', '.join(items)}]"] if self.is_list else items
        return self.between.join(self._space.join([self.opener, it, self.closer]) for it in items)
