"""Writing a grammar in llguidance's form of Lark. Each method returns an expression."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable

from bitlathe._chat.answers import Json
from bitlathe._chat.marks import Marks
from bitlathe._chat.tools import Parameter, Tool

_ANY = "/(?s:.*)/"
_SPACE = r" |\n[ \t]{0,24}"
"""Between the parts of JSON. Without a bound, a small model may write spaces for ever."""
_MOST_READ = 32 << 20
"""Characters of schemas. A parameter may refer to all of its tool's, which then counts again."""


class Lark:
    """With `ignores_loose_schemas`, a tool that is not strict may get any arguments."""

    def __init__(self, marks: Marks, ignores_loose_schemas: bool = False) -> None:
        self._marks, self._ignores_loose_schemas = marks, ignores_loose_schemas
        self._lines = [f"TEXT: {_ANY}"]
        self._included: list[Json] = []
        self._read = 0
        self.text = "TEXT"
        """The text with which an answer may begin. No text holds a mark's token."""

    def grammar(self, start: str) -> str:
        main = {"name": "main", "lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        return json.dumps({"grammars": [main, *self._included]})

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def terminal(self, body: str) -> str:
        name = f"TERMINAL_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def include(self, lark: str) -> str:
        name = f"included_{len(self._included)}"
        self._included.append({"name": name, "lark_grammar": lark})
        return f"@{name}"

    def literal(self, text: str) -> str:
        tokens, parts = self._marks.tokens, self._marks.split(text)
        return " ".join(f"<[{tokens[p]}]>" if p in tokens else quoted(p) for p in parts) or '""'

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def opening(self, mark: str) -> str:
        """A mark that may begin an answer, and with which `text` then cannot begin."""
        if self._is_token(mark):
            return rf'"\n"? {self.literal(mark)}'  # some models first end the prompt's line
        self.text = self.terminal(rf"TEXT & ~(/\s*/ {quoted(mark)} TEXT)")
        return self.terminal(rf'"\n"? {quoted(mark)}')

    def until(self, mark: str, text: str = "TEXT", *, may_spell_it: bool = False) -> str:
        """The text, and then the mark."""
        if not self._is_token(mark):
            return self.rule(f"{text} {quoted(mark)}", "[lazy]")
        text = text if may_spell_it else self.terminal(f"{text} & ~(TEXT {quoted(mark)} TEXT)")
        return f"{text} {self.literal(mark)}"

    def json(self, schema: Json, is_strict: bool = True) -> str:
        """Unless it is strict, keywords that cannot be enforced are passed over."""
        options = {"whitespace_pattern": _SPACE, "lenient": not is_strict}
        options["coerce_one_of"] = not is_strict
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def json_arguments(self, tool: Tool) -> str:
        is_ignored = self._ignores_loose_schemas and not tool.is_strict
        return self.json({"type": "object"} if is_ignored else tool.schema, tool.is_strict)

    def json_value(self, tool: Tool, parameter: Parameter) -> str:
        is_ignored = self._ignores_loose_schemas and not tool.is_strict
        return self.json({} if is_ignored else parameter.schema, tool.is_strict)

    def keyed_arguments(
        self,
        tool: Tool,
        write: Callable[[str, Parameter], str],
        separator: str = "",
        is_sorted: bool = False,
    ) -> str:
        """Arguments that stand one by one. `write` makes one from an expression for its key."""
        if tool.is_strict and not tool.is_plain:
            raise ValueError(
                f"this model writes its arguments one by one, so the strict tool {tool.name!r} "
                "needs a schema with only properties and required at its top"
            )
        self._read += len(tool.properties) * len(json.dumps(tool.schema))
        if self._read > _MOST_READ:
            raise ValueError("the tools have too many parameters for a grammar; offer fewer")
        between = self.literal(separator)
        if not tool.properties and tool.schema.get("additionalProperties") is not False:
            schema = tool.schema.get("additionalProperties")
            values = Parameter("", schema, tool.schema)
            values.is_bare = False
            one = self.rule(write("/[A-Za-z_][A-Za-z0-9_]{0,63}/", values))
            return self.rule(f"({one} ({between} {one})*)?")
        # `first` is the rest of the list if nothing precedes it, and `later` if something does.
        first = later = '""'
        for name in reversed(
            sorted(tool.properties, key=str.lower) if is_sorted else tool.properties
        ):
            parameter = tool.parameter(name)
            one = self.rule(write(quoted(name), parameter))
            if parameter.is_required:
                first, later = self.rule(f"{one} {later}"), self.rule(f"{between} {one} {later}")
            else:
                first = self.rule(f"{one} {later} | {first}")
                later = self.rule(f"({between} {one})? {later}")
        return first

    def bare_value(self, tool: Tool, parameter: Parameter, space: str, closer: str) -> str:
        """A string without quotes, or else JSON; then the mark that ends it."""
        if parameter.is_bare and parameter.is_any_string:
            return self.until(closer)
        if parameter.is_bare:
            value = self.either(map(quoted, parameter.choices + ["null"] * parameter.is_nullable))
        else:
            value = self.json_value(tool, parameter)
        return f"{value} {self.literal(space + closer)}"

    def _is_token(self, mark: str) -> bool:
        return self._marks.split(mark)[0] in self._marks.tokens


def quoted(text: str) -> str:
    return json.dumps(text)
