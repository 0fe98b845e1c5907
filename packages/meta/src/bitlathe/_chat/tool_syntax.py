"""The ways in which model families write a tool call, for tokenizers that do not say.

<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>         Hermes, Qwen, Granite
<tool_call><function=f><parameter=x>1</parameter></function>        Qwen 3.5
<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value>            GLM
<|tool_call>call:f{x:1}<tool_call|>                                 Gemma 4
<|tool_call_start|>[f(x=1)]<|tool_call_end|>                        LFM2
[TOOL_CALLS]f[ARGS]{"x": 1}                                         Mistral
to=functions.f<|channel|>commentary json<|message|>{"x": 1}         gpt-oss
{"name": "f", "parameters": {"x": 1}}  or  [f(x=1)]                 Llama, with no opener
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_CLOSERS = {
    "<tool_call>": "</tool_call>",
    "<tool_calls>": "</tool_calls>",
    "<seed:tool_call>": "</seed:tool_call>",
    "<TOOLCALL>": "</TOOLCALL>",
    "<|tool_call|>": "<|/tool_call|>",
    "<|tool_call>": "<tool_call|>",
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<|python_start|>": "<|python_end|>",
}
OPENERS = (*_CLOSERS, "[TOOL_CALLS]", "<|python_tag|>", "<function=", " to=functions.")
_QUOTE = '<|"|>'
MARKERS = {*OPENERS, *_CLOSERS.values(), "[CALL_ID]", "[ARGS]", _QUOTE}
MARKERS |= {"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"}
"""A tokenizer may have any of these as a special token."""

_BETWEEN = (*_CLOSERS, *_CLOSERS.values(), "[TOOL_CALLS]", "<|python_tag|>", "</function>")
_GAP = re.compile(rf"(?:[\s;]|{'|'.join(map(re.escape, _BETWEEN))})*")
_NAME = r"([\w.-]+)"
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"(?s)<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>")
_GEMMA_WORD = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([^\s{}\[\],:<]+)(?=:)', re.DOTALL)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}

Functions = Mapping[str, Any]
"""The `function` of each tool, by its name."""
_Found = tuple[list[Any], int]
"""Calls, and where they end."""


def read_calls(text: str, functions: Functions) -> tuple[list[Any], str]:
    """The calls at the start of the text, and the rest. Raises if one is malformed."""
    calls: list[Any] = []
    at = 0
    while (at := gap.end() if (gap := _GAP.match(text, at)) else at) < len(text):
        for pattern, read in _FORMS:
            if match := pattern.match(text, at):
                found, at = read(match, functions)
                calls += found
                break
        else:
            break
    return calls, text[at:] if calls else text


def _json(match: re.Match[str], _: Functions) -> _Found:
    value, end = json.JSONDecoder().raw_decode(match.string, match.start())
    return value if isinstance(value, list) else [value], end


def _name_then_json(match: re.Match[str], _: Functions) -> _Found:
    arguments, end = json.JSONDecoder().raw_decode(match.string, match.end())
    return [{"name": match[1], "arguments": arguments}], end


def _tagged(match: re.Match[str], functions: Functions) -> _Found:
    name, body = match.groups()
    tags = _KEY_AND_VALUE if body.lstrip().startswith("<arg_key>") else _PARAMETER
    if tags.sub("", body).strip():
        raise ValueError("there is text between the arguments")
    arguments = dict(_typed(functions[name], tags.findall(body)))
    return [{"name": name, "arguments": arguments}], match.end()


def _typed(function: Any, arguments: list[tuple[str, str]]) -> Iterator[tuple[str, Any]]:
    """These values are written bare, so only the tool's schema tells 1 from "1"."""
    schemas = (function.get("parameters") or {}).get("properties")
    for key, text in arguments:
        schema = schemas.get(key) if isinstance(schemas, dict) else None
        kind = schema.get("type", "") if isinstance(schema, dict) else "string"
        try:
            yield key, text if "string" in kind else json.loads(text)
        except ValueError:
            yield key, {"True": True, "False": False, "None": None}.get(text, text)


def _gemma(match: re.Match[str], _: Functions) -> _Found:
    """It is JSON with bare keys, and other quotes in which nothing is escaped."""
    arguments = _GEMMA_WORD.sub(lambda word: json.dumps(word[2] or word[1]), match[2])
    return [{"name": match[1], "arguments": json.loads(arguments)}], match.end()


def _python(match: re.Match[str], _: Functions) -> _Found:
    """The text is parsed and never run: arguments must be literals."""
    tree: Any = _JsonConstants().visit(ast.parse(match[0], mode="eval"))
    calls = []
    for call in tree.body.elts:
        if call.args or not all(each.arg for each in call.keywords):
            raise ValueError("an argument has no name")
        arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        calls.append({"name": ast.unparse(call.func), "arguments": arguments})
    return calls, match.end()


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


_FORMS: list[tuple[re.Pattern[str], Callable[[re.Match[str], Functions], _Found]]] = [
    (re.compile(pattern, re.DOTALL), read)
    for pattern, read in (
        (rf"{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]\s*", _name_then_json),
        (rf"to=functions\.{_NAME}.*?<\|message\|>\s*", _name_then_json),
        (rf"<function={_NAME}>\s*(?=\{{)", _name_then_json),
        (rf"<function={_NAME}>(.*?)</function>", _tagged),
        (rf"{_NAME}\s*(<arg_key>.*?|)</tool_call>", _tagged),
        (rf"call:{_NAME}(\{{.*?\}})<tool_call\|>", _gemma),
        (rf"\[{_NAME}\(.*?\)\](?=\s*(?:<\||$))", _python),
        (r"[{\[]", _json),
    )
]
