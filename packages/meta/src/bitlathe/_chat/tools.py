"""The tools that a model is offered, and what their schemas say about an argument."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bitlathe._chat.answers import Json, ToolCall

# Python's parser raises MemoryError at deep nesting.
MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(SyntaxError, RecursionError, MemoryError),
)
"""What reading a model's call may raise."""

_DEFINITIONS = ("$defs", "definitions")
_UNIONS = ("anyOf", "oneOf", "allOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable", "$comment"}
_MOST_ALTERNATIVES = 256
_KINDS = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


class Parameter:
    """Several syntaxes write a string without quotes, so only the schema tells 1 from "1"."""

    def __init__(self, name: str, schema: Any, root: Json) -> None:
        self.name = name
        self.is_required = name in (root.get("required") or ())
        definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        self.schema: Json = definitions | schema if isinstance(schema, dict) else {}
        """It stands alone."""
        self.choices: list[str] = []
        """The strings that the schema lists."""
        self.is_any_string = False
        self.is_bare = True
        """Whether a grammar can write every value without quotes."""
        self._kinds: set[str] = set()
        pending = [schema]
        for at, each in enumerate(pending):
            if at == _MOST_ALTERNATIVES:
                self.is_bare = False
                break
            pending += self._add(each if isinstance(each, dict) else {}, root)
        self.is_bare &= "string" in self._kinds and self._kinds <= {"string", "null"}
        self.is_nullable = "null" in self._kinds

    def _add(self, schema: Json, root: Json) -> list[Any]:
        """Takes in one alternative, and returns those that it refers to."""
        keys = schema.keys() - _ANNOTATIONS
        inner = [
            each for key in _UNIONS if isinstance(schema.get(key), list) for each in schema[key]
        ]
        if "$ref" in schema:
            inner.append(resolved(schema["$ref"], root))
        if schema.get("nullable"):
            self._kinds.add("null")
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        if inner:
            self.is_bare &= keys in ({"anyOf"}, {"$ref"})
        elif isinstance(listed, list):
            self.choices += [value for value in listed if isinstance(value, str)]
            self._kinds.update(*(_KINDS[type(value)] for value in listed))
            self.is_bare &= keys <= {"type", "enum", "const"}
        else:
            named = schema.get("type")
            kinds = set(map(str, named if isinstance(named, list) else [named]))
            self._kinds.update(kinds if named else set().union(*_KINDS.values()))
            self.is_any_string |= "string" in kinds
            self.is_bare &= keys == {"type"}
        return inner

    def value_of(self, text: str) -> Any:
        """What text without quotes stands for."""
        if text in self.choices:
            return text
        for read in (json.loads, ast.literal_eval):  # templates write True and None too
            with suppress(*MALFORMED):
                value = read(text.strip())
                if "string" not in self._kinds:
                    return value
                # 3.10 is no way to write the number 3.1, where a string will do.
                is_exact = isinstance(value, list | dict) or text in (
                    json.dumps(value),
                    repr(value),
                )
                if is_exact and not isinstance(value, str) and _KINDS[type(value)] & self._kinds:
                    return value
        return text


def resolved(reference: Any, root: Json) -> Any:
    """The part of the schema that a `$ref` names, or one that allows anything."""
    found: Any = root
    for key in str(reference).split("/")[1:]:
        found = found.get(key, {}) if isinstance(found, dict) else {}
    return found


class Tool:
    def __init__(self, given: Any, where: str) -> None:
        function = given.get("function") if isinstance(given, dict) else None
        if not (isinstance(function, dict) and given.get("type", "function") == "function"):
            raise ValueError(f"{where} must have the type 'function' and an object 'function'")
        function = {key: value for key, value in function.items() if value is not None}
        for key, kind in {"name": str, "description": str, "parameters": dict}.items():
            if not isinstance(function.get(key, kind()), kind):
                legal = "a string" if kind is str else "an object"
                raise ValueError(f"{where}.function.{key} must be {legal}")
        if not function.get("name"):
            raise ValueError(f"{where}.function needs a name")
        self.is_strict = function.pop("strict", False) is True
        self.name: str = function["name"]
        self.function = function
        """As the template is given it."""

    @cached_property
    def schema(self) -> Json:
        """Of the arguments. Unless it says otherwise, a model is not to make up further ones."""
        schema: Json = self.function.get("parameters") or {"properties": {}}
        if "$ref" in schema and isinstance(target := resolved(schema["$ref"], schema), dict):
            schema = {key: schema[key] for key in _DEFINITIONS if key in schema} | target
        is_closed = "properties" in schema and not any(key in schema for key in _UNIONS)
        return {"type": "object"} | ({"additionalProperties": False} if is_closed else {}) | schema

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        properties, required = (
            self.schema.get("properties") or {},
            self.schema.get("required") or [],
        )
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise ValueError(f"the parameters of the tool {self.name!r} are no JSON schema")
        properties = properties | {str(key): {} for key in required if str(key) not in properties}
        return {key: Parameter(key, schema, self.schema) for key, schema in properties.items()}

    @property
    def is_plain(self) -> bool:
        """Whether its schema says no more than which parameters there are, each by itself."""
        known = {"type", "properties", "required", "additionalProperties", "$schema", *_DEFINITIONS}
        return self.schema.keys() <= known | _ANNOTATIONS


@dataclass
class Toolbox:
    """The tools that one answer may call."""

    tools: dict[str, Tool]
    is_required: bool = False
    is_parallel: bool = True
    is_constrained: bool = False
    """Whether a grammar writes the calls."""
    is_exclusive: bool = False
    """Whether the answer is either calls or text, and never both."""

    @classmethod
    def choose(cls, tools: Sequence[Tool], choice: Any, is_parallel: bool) -> Toolbox | None:
        """`choice` is OpenAI's `tool_choice`."""
        offered = {tool.name: tool for tool in tools}
        match choice:
            case "none":
                return None
            case "auto":
                return cls(offered, False, is_parallel) if offered else None
            case "required" if offered:
                return cls(offered, True, is_parallel)
            case "required":
                raise ValueError("tool_choice requires a call, and there are no tools")
            case {"type": "function", "function": {"name": str(name)}}:
                return cls(_named(offered, [name]), True, False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
                names = [Tool(each, "an allowed tool").name for each in allowed]
                return cls.choose(list(_named(offered, names).values()), mode, is_parallel)
        raise ValueError("tool_choice must be 'auto', 'none', 'required' or a function")

    @cached_property
    def _names(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.tools, key=len, reverse=True))))

    def named_at(self, text: str, at: int) -> tuple[Tool, int]:
        """The tool whose name stands there, and where the name ends."""
        if not (name := self._names.match(text, at)):
            raise LookupError("there is no such tool")
        return self.tools[name[0]], name.end()

    def bare_value(self, tool: Tool, key: str, text: str) -> Any:
        parameter = tool.parameters.get(key)
        if self.is_constrained and not (parameter and parameter.is_bare):
            return json.loads(text)
        return parameter.value_of(text) if parameter else text

    def call(self, name: str, arguments: Any) -> ToolCall:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise TypeError("the arguments are not an object")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        # As bytes, since an escape may have made half of a surrogate pair.
        return ToolCall(self.tools[name].name, json.loads(text.encode()))


def _named(tools: dict[str, Tool], names: list[str]) -> dict[str, Tool]:
    for name in names:
        if name not in tools:
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
    return {name: tools[name] for name in names}
