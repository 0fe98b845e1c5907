"""The tools that a model is offered, and what their schemas say about an argument."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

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
_ALL_KINDS: set[str] = set().union(*_KINDS.values())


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
        self._kinds = _kinds_of(schema, root, {})
        keys = schema.keys() - _ANNOTATIONS if isinstance(schema, dict) else None
        self.is_any_boolean = keys == {"type"} and self._kinds == {"boolean"}
        for at, each in enumerate(_parts(schema, root)):
            if at == _MOST_ALTERNATIVES:
                self.is_bare = False
                break
            self._add(each, root)
        self.is_bare &= "string" in self._kinds and self._kinds <= {"string", "null"}
        self.is_nullable = "null" in self._kinds

    def _add(self, schema: Json, root: Json) -> None:
        keys = schema.keys() - _ANNOTATIONS
        if _inner(schema, root):
            self.is_bare &= keys in ({"anyOf"}, {"$ref"})
        elif (listed := _listed(schema)) is not None:
            self.choices += [value for value in listed if isinstance(value, str)]
            self.is_bare &= keys <= {"type", "enum", "const"}
        else:
            self.is_any_string |= "string" in _named_kinds(schema)
            self.is_bare &= keys == {"type"}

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


def _inner(schema: Json, root: Json, keys: Sequence[str] = (*_UNIONS, "$ref")) -> list[Any]:
    """The schemas that it gives under those keys."""
    found = [each for key in keys if isinstance(schema.get(key), list) for each in schema[key]]
    return [*found, resolved(schema["$ref"], root)] if "$ref" in schema.keys() & keys else found


def _parts(schema: Any, root: Json) -> Iterator[Json]:
    """It, and each schema that it is made of, once."""
    pending, seen = [schema], set()
    for each in pending:
        if not isinstance(each, dict):
            yield {}
        elif id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += _inner(each, root)


def _listed(schema: Json) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def _named_kinds(schema: Json) -> set[str]:
    named = schema.get("type") or []
    kinds = set(map(str, named if isinstance(named, list) else [named]))
    return kinds | {"integer"} if "number" in kinds else kinds


def _kinds_of(schema: Any, root: Json, known: dict[int, set[str]]) -> set[str]:
    """The types that it allows. `known` has them by each schema's id, as references may loop."""
    if not isinstance(schema, dict) or id(schema) in known or len(known) == _MOST_ALTERNATIVES:
        return known.get(id(schema), _ALL_KINDS)
    known[id(schema)] = _ALL_KINDS
    kinds = _named_kinds(schema) or _ALL_KINDS
    if (listed := _listed(schema)) is not None:
        kinds = set().union(*(_KINDS[type(value)] for value in listed))
    for each in _inner(schema, root, ("allOf", "$ref")):
        kinds = kinds & _kinds_of(each, root, known)
    if options := _inner(schema, root, ("anyOf", "oneOf")):
        kinds = kinds & set().union(*(_kinds_of(each, root, known) for each in options))
    known[id(schema)] = kinds | {"null"} if schema.get("nullable") else kinds
    return known[id(schema)]


def resolved(reference: Any, root: Json) -> Any:
    """The part of the schema that a `$ref` names, or one that allows anything."""
    found: Any = root
    try:
        for key in unquote(str(reference)).split("/")[1:]:
            name = key.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        return True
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
    def properties(self) -> Json:
        """The schema of each parameter that it names at its top."""
        properties, required = (
            self.schema.get("properties") or {},
            self.schema.get("required") or [],
        )
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise ValueError(f"the parameters of the tool {self.name!r} are no JSON schema")
        return properties | {str(key): {} for key in required if str(key) not in properties}

    def parameter(self, name: str) -> Parameter:
        return Parameter(name, self.properties[name], self.schema)

    def parameter_anywhere(self, name: str) -> Parameter:
        """A union may describe it too. One of which the schema is silent is a string."""
        if self.properties.get(name):
            return self.parameter(name)
        parts = islice(_parts(self.schema, self.schema), _MOST_ALTERNATIVES)
        found = [it["properties"][name] for it in parts if name in (it.get("properties") or ())]
        others = self.schema.get("additionalProperties")
        if not (others and isinstance(others, dict)):
            others = self.properties.get(name, {"type": "string"})
        return Parameter(name, {"anyOf": found} if found else others, self.schema)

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
        if self.is_constrained and not (key in tool.properties and tool.parameter(key).is_bare):
            return json.loads(text)
        return tool.parameter_anywhere(key).value_of(text)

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
