"""Checking a conversation in OpenAI's form, and recasting what a template would refuse or drop."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bitlathe._chat.answers import Json
from bitlathe._chat.syntaxes.calls import CallSyntax
from bitlathe._chat.tools import Tool

_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "reasoning", "thinking")


def checked(messages: Sequence[Any]) -> list[Json]:
    """Each message with a string as its content, and with only the fields that templates read."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a list of at least 1 message")
    result = [_message(each, f"messages.{index}") for index, each in enumerate(messages)]
    while len(result) > 1 and result[0]["role"] == result[1]["role"] == "system":
        result[:2] = [_joined(*result[:2])]
    return result


def _message(given: Any, where: str) -> Json:
    if not isinstance(given, Mapping):
        raise ValueError(f"{where} must be an object with a role and content")
    if (role := given.get("role")) not in _ROLES:
        raise ValueError(f"{where}.role must be one of {', '.join(_ROLES)}")
    if given.get("content") is None and role != "assistant":
        raise ValueError(f"{where}: a {role} message needs content")
    for key in ("function_call", "audio"):
        if given.get(key) is not None:
            raise ValueError(f"{where}.{key} is not supported")
    text, reasoning = _content(given.get("content") or "", f"{where}.content")
    message = {"role": "system" if role == "developer" else role, "content": text}
    message |= {key: _string(given, key, where) for key in ("name", "tool_call_id")}
    if role == "assistant":
        thoughts = [*(_string(given, key, where) for key in _REASONING), reasoning]
        message["reasoning_content"] = next(filter(None, thoughts), "")
        if not isinstance(calls := given.get("tool_calls") or [], list | tuple):
            raise ValueError(f"{where}.tool_calls must be a list")
        message["tool_calls"] = [_call(it, f"{where}.tool_calls.{i}") for i, it in enumerate(calls)]
    return {key: value for key, value in message.items() if value or key == "content"}


def _string(given: Mapping[str, Any], key: str, where: str) -> str:
    if not isinstance(value := given.get(key) or "", str):
        raise ValueError(f"{where}.{key} must be a string")
    return value


def _content(content: Any, where: str) -> tuple[str, str]:
    """Its text and its reasoning."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list | tuple):
        raise ValueError(f"{where} must be a string or a list of parts")
    parts: dict[str, list[str]] = {"text": [], "thinking": []}
    for index, part in enumerate(content):
        match part:
            case {"type": "text" | "thinking" as kind}:
                parts[kind].append(_string(part, kind, f"{where}.{index}"))
            case _:
                raise ValueError(f"{where}.{index}.type must be 'text'; only text is supported")
    return "\n".join(parts["text"]), "\n".join(parts["thinking"])


def _call(given: Any, where: str) -> Json:
    """The API has the arguments' JSON in a string, and templates want the object."""
    match given:
        case {"function": {"name": str(name), **rest}}:
            arguments = rest.get("arguments") or {}
        case _:
            raise ValueError(f"{where} needs a function with a name")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"{where}.function.arguments must be a JSON object in a string")
    function = {"name": name, "arguments": arguments}
    return {"id": _string(given, "id", where), "type": "function", "function": function}


def _joined(first: Json, second: Json) -> Json:
    return first | {"content": "\n\n".join(filter(None, (first["content"], second["content"])))}


def with_system_as_user(messages: list[Json], start: int) -> list[Json]:
    """The system messages from `start` on stay in their places, so that the cache still fits."""
    result, is_open = messages[:start], False
    for message in messages[start:]:
        is_system = message["role"] == "system"
        follows_input = bool(result) and result[-1]["role"] in ("user", "tool")
        if (is_system and follows_input) or (is_open and message["role"] == "user"):
            result[-1] = _joined(result[-1], message)
        else:
            result.append(message | {"role": "user"} if is_system else message)
        is_open = is_system and result[-1]["role"] == "user"
    return result


def alternating(messages: list[Json]) -> list[Json]:
    result = messages[:1]
    for message in messages[1:]:
        if message["role"] == result[-1]["role"] == "user":
            result[-1] = _joined(result[-1], message)
        else:
            result.append(message)
    return result


def with_call_ids(messages: list[Json], syntax: CallSyntax) -> Iterator[Json]:
    for message in messages:
        if "tool_calls" in message:
            calls = [it | {"id": syntax.call_id(it["id"])} for it in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": syntax.call_id(message.get("tool_call_id", ""))}
        yield message


def with_one_call_a_message(messages: list[Json]) -> list[Json]:
    """Each call is followed by its own result."""
    result, pending = [], messages[::-1]
    while pending:
        message = pending.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        places = {call["id"]: index for index, call in enumerate(calls)}
        results: list[Json] = []
        while pending and pending[-1]["role"] == "tool":
            results.append(pending.pop())
        turns = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        turns[0][0] = message | {"tool_calls": calls[:1]}
        for index, each in enumerate(results):
            index = places.get(each["tool_call_id"], index) if len(places) == len(calls) else index
            turns[min(index, len(calls) - 1)].append(each)
        result += [each for turn in turns for each in turn]
    return result


def with_calls_as_text(messages: Iterable[Json], syntax: CallSyntax) -> Iterator[Json]:
    for message in messages:
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            written = syntax.write([call["function"] for call in calls])
            message["content"] = syntax.between.join(filter(None, (message["content"], written)))
        yield message


def with_results_as_user(messages: Iterable[Json]) -> list[Json]:
    result: list[Json] = []
    was_result = False
    for message in messages:
        if is_result := message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": text}
        if was_result and message["role"] == "user":
            result[-1] = _joined(result[-1], message)
        else:
            result.append(message)
        was_result = is_result
    return result


def with_tools_described(messages: list[Json], functions: list[Json], example: str) -> list[Json]:
    """`example` is a call in the syntax that the model is to use."""
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    text = (
        f"You can call these tools, each given with a JSON schema of its parameters:\n{listed}\n\n"
        f"To call a tool, write this, and then wait for its result:\n{example}\n"
        "If no tool is needed, answer as usual."
    )
    own = {"role": "system", "content": text}
    has_system = messages[0]["role"] == "system"
    return [_joined(messages[0], own), *messages[1:]] if has_system else [own, *messages]


def function_for(template: str, tool: Tool) -> Json:
    """A template that reads a tool's fields one by one fails on a missing one."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {
        key: value
        for key, value in defaults.items()
        if key not in tool.function
        and any(form in template for form in (f".{key}", f"['{key}']", f'["{key}"]'))
    }
    return tool.function | missing
