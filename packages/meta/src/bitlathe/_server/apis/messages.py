"""Anthropic's /v1/messages."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

from pydantic import Field
from starlette.responses import Response

from bitlathe._chat.answers import Json, Piece
from bitlathe._chat.planning import Chat, Plan
from bitlathe._server.apis.fields import (
    Chatting,
    Messages,
    Object,
    ResponseFormat,
    Stops,
    Tools,
    text_of,
)
from bitlathe._server.jobs import Job, News
from bitlathe._server.models import LanguageModel
from bitlathe._server.replies import EventStream, named_event, new_id, reply

_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""A client's note to Anthropic. It changes with each request, so no prefix would be reused."""


class _Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class _ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(Object):
    effort: str | None = None
    format: ResponseFormat | None = None


class _Metadata(Object):
    user_id: str = ""


class MessageBody(Chatting):
    harmless = Chatting.harmless | dict.fromkeys(("mcp_servers", "container"), ([],))

    messages: Messages
    system: str | list[Any] = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = []
    tools: Tools = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: ResponseFormat | None = None
    metadata: _Metadata = _Metadata()


async def create(model: LanguageModel, body: MessageBody, job: Job) -> Response:
    plan = await job.prepare(lambda: _plan(model, body))
    news = await job.generate(model.engine, [plan], 1, body.stream)
    output = _Output(model.name, job)
    if body.stream:
        events = (b"".join(map(named_event, some)) async for some in output.events(news))
        return EventStream(events, lambda error: named_event(error.for_anthropic()))
    async for _ in output.events(news):
        pass
    return await reply(output.message())


async def count(model: LanguageModel, body: MessageBody, job: Job) -> Response:
    plan = await job.prepare(lambda: _plan(model, body))
    return await reply({"input_tokens": len(plan.prompt)})


def _plan(model: LanguageModel, body: MessageBody) -> Plan:
    model.engine.planner.prompter.check_size([body.system, body.messages, body.tools])
    system = _BILLING.sub("", text_of(body.system, "system"))
    messages = [{"role": "system", "content": system}] if system else []
    for index, message in enumerate(body.messages):
        messages += _messages(message, f"messages.{index}.content")
    choice, thinking, effort = body.tool_choice, body.thinking, body.output_config.effort
    choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
    if thinking is not None:
        effort = "none" if thinking.type == "disabled" else effort or "high"
    chat = Chat(
        messages,
        list(map(_tool, body.tools)),
        choices.get(choice.type, choice.type),
        not choice.disable_parallel_tool_use,
        reasoning_effort=effort,
        is_effort_a_hint=True,  # here it lets a model think, and does not tell it to
        reasoning_budget=thinking.budget_tokens if thinking else body.budget,
        variables=body.chat_template_kwargs,
        continues=messages[-1]["role"] == "assistant",
    )
    format = body.output_config.format or body.output_format
    options = body.options(
        format.format() if format else None,
        body.metadata.user_id,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
    )
    return model.engine.planner.chat(chat, options)


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise ValueError(f"the tool {tool['type']!r} is Anthropic's own; give one with a schema")
    function = {key: tool.get(key) for key in ("name", "description", "strict")}
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema")}}


def _messages(message: Json, where: str) -> Iterator[Json]:
    """Each result of a tool is a message of its own for a template."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(content, list):
        yield {"role": role, "content": content}
        return
    texts, thoughts, calls, has_results = [], [], [], False
    for index, block in enumerate(content):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass  # only Anthropic can read it
            case {"type": "tool_use", "name": name} if role == "assistant":
                function = {"name": name, "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            case {"type": "tool_result"} if role == "user":
                text = text_of(block.get("content") or "", f"{where}.{index}.content")
                text = f"Error: {text}" if block.get("is_error") else text
                has_results = True
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
            case _:
                raise ValueError(f"{where}.{index} must be text, thinking, a call or its result")
    if texts or not has_results:
        parts = {"content": "\n".join(texts), "reasoning_content": "\n".join(thoughts)}
        yield {"role": role, **parts, "tool_calls": calls}


class _Output:
    """Builds the message's blocks, and tells each step of that as an event."""

    def __init__(self, model: str, job: Job) -> None:
        self._job = job
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Json] = []

    def message(self) -> Json:
        return self._head | {"content": self._blocks, **self._ending(), "usage": self._usage()}

    async def events(self, all_news: AsyncIterator[News]) -> AsyncIterator[list[Json]]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield [{"type": "message_start", "message": self.message() | empty}]
        async for news in all_news:
            pieces = [piece for _, some in news for piece in some]
            yield [it for each in pieces for it in self._add(each)] if news else [{"type": "ping"}]
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield [*self._end_block(), ending, {"type": "message_stop"}]

    def _add(self, piece: Piece) -> Iterator[Json]:
        if call := piece.tool_call:
            yield from self._begin(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            )
            self._blocks[-1]["input"] = call.arguments
            text = json.dumps(call.arguments, ensure_ascii=False)
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
            return
        kind, text = ("text", piece.text) if piece.text else ("thinking", piece.reasoning)
        if not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._begin(
                {"type": kind, kind: ""} | ({} if piece.text else {"signature": ""})
            )
        self._blocks[-1][kind] += text
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._end_block()
        self._blocks.append(dict(block))
        yield self._event("start", content_block=block)

    def _end_block(self) -> list[Json]:
        return [self._event("stop")] if self._blocks else []

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}

    def _ending(self) -> Json:
        generation = self._job.generations[0]
        if generation.answer.finish == "length":
            reason = "max_tokens"
        elif generation.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if generation.answer.tool_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": generation.stop_string}

    def _usage(self) -> Json:
        usage = self._job.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning, **usage.predictions()},
        }
