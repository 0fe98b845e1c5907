"""/v1/responses. The server keeps no conversations, so each request holds the whole of its own."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from starlette.responses import Response

from bitlathe._chat.answers import Json, Piece, ToolCall
from bitlathe._chat.planning import Chat, Plan
from bitlathe._server import limits
from bitlathe._server.apis.fields import (
    Chatting,
    Messages,
    Object,
    Reasoning,
    ResponseFormat,
    Stop,
    Stops,
    Tools,
    named,
    text_of,
)
from bitlathe._server.errors import ApiError
from bitlathe._server.jobs import Job, News
from bitlathe._server.models import LanguageModel
from bitlathe._server.replies import EventStream, named_event, new_id, reply

_TEXTS = ("input_text", "output_text", "text")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_UNSET: tuple[Any, ...] = (False, "", [])
_STATE = ("previous_response_id", "conversation", "prompt", "background", "context_management")
_OF_CHAT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "n_cmpl"), (1,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "continue_final_message"), _UNSET),
    "add_generation_prompt": (True,),
    "extra_params": ({},),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
}
"""llama-server takes a chat completion's fields here too."""

_Short = Annotated[str, Field(max_length=limits.METADATA_CHARACTERS)]


class _Text(Object):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ResponseBody(Chatting):
    harmless = Chatting.harmless | dict.fromkeys(_STATE, _UNSET) | _OF_CHAT

    input: str | Messages
    instructions: str | None = None
    max_output_tokens: int | None = named(
        "max_output_tokens", "max_completion_tokens", "max_tokens", "n_predict", ge=1
    )
    stop: Stop | Stops = []
    tools: Tools = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: _Text = _Text()
    include: list[Any] = []
    metadata: dict[_Short, _Short] = Field({}, max_length=limits.METADATA_PAIRS)


class _Offer(NamedTuple):
    """A tool that the client runs, as the function that the model is shown."""

    function: Json
    name: str
    namespace: str | None
    is_custom: bool


async def create(model: LanguageModel, body: ResponseBody, job: Job) -> Response:
    plan, offers = await job.prepare(lambda: _plan(model, body))
    news = await job.generate(model.engine, [plan], 1, body.stream)
    output = _Output(model.name, body, offers, job)
    if body.stream:
        return EventStream(output.events(news), output.failure)
    async for _ in output.events(news):
        pass
    return await reply(output.response)


async def count(model: LanguageModel, body: ResponseBody, job: Job) -> Response:
    plan, _ = await job.prepare(lambda: _plan(model, body))
    return await reply({"object": "response.input_tokens", "input_tokens": len(plan.prompt)})


def _plan(model: LanguageModel, body: ResponseBody) -> tuple[Plan, dict[str, _Offer]]:
    if "message.output_text.logprobs" in body.include:
        raise ValueError("logprobs are not supported here; use /v1/chat/completions")
    model.engine.planner.prompter.check_size([body.input, body.tools])
    offers = {offer.function["name"]: offer for offer in _offers(body.tools, None)}
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    chat = Chat(
        [*system, *_messages(items)],
        [{"type": "function", "function": offer.function} for offer in offers.values()],
        _tool_choice(body.tool_choice),
        body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        reasoning_budget=body.budget,
        variables=body.chat_template_kwargs,
    )
    stop = [body.stop] if isinstance(body.stop, str) else body.stop
    options = body.options(body.text.format.format(), max_tokens=body.max_output_tokens, stop=stop)
    return model.engine.planner.chat(chat, options), offers


def _offers(tools: list[Any], namespace: str | None) -> Iterator[_Offer]:
    """The tools that OpenAI would run itself are left out. Agents offer them to any server."""
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(inner)} if not namespace:
                yield from _offers(inner, name)
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                function: Json = {"name": _full_name(tool, namespace)}
                function |= {key: tool.get(key) for key in ("description", "parameters", "strict")}
                if kind == "custom":
                    function["parameters"] = _FREE_TEXT
                    if isinstance(form := tool.get("format"), dict) and "definition" in form:
                        about = f"The input must follow this grammar:\n{form['definition']}"
                        function["description"] = (
                            f"{tool.get('description') or ''}\n{about}".strip()
                        )
                yield _Offer(function, name, namespace, kind == "custom")
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                pass
            case _:
                raise ValueError("each of the tools needs a type and a name")


def _full_name(item: Json, namespace: str | None = None) -> str:
    namespace = namespace or item.get("namespace")
    return f"{namespace}.{item['name']}" if namespace else item["name"]


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function" | "custom", "name": str()}:
            return {"type": "function", "function": {"name": _full_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"allowed_tools": {"mode": mode, "tools": list(map(_tool_choice, tools))}}
    return choice


def _messages(items: list[Json]) -> list[Json]:
    """An answer's reasoning, text and calls are separate items here, and one message there."""
    messages: list[Json] = []

    def answer(*later_parts: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(part) for part in later_parts):
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        where = f"input.{index}"
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                message, text = answer("tool_calls"), text_of(content, f"{where}.content", _TEXTS)
                message["content"] = "\n\n".join(filter(None, (message["content"], text)))
            case {"type": "message", "role": role, "content": content}:
                messages.append(
                    {"role": role, "content": text_of(content, f"{where}.content", _TEXTS)}
                )
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary") or []
                if text := text_of(parts, where, ("reasoning_text", "summary_text", "text")):
                    answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case {"type": "function_call" | "custom_tool_call" as kind, "name": str()}:
                is_function = kind == "function_call"
                arguments = item.get("arguments") if is_function else {"input": item.get("input")}
                function = {"name": _full_name(item), "arguments": arguments}
                answer()["tool_calls"].append({"id": item.get("call_id"), "function": function})
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                text = text_of(output, f"{where}.output", _TEXTS)
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": text}
                )
            case _:
                raise ValueError(
                    f"{where} must be a whole message, reasoning, a tool call or a call's output"
                )
    return messages


class _Output:
    """Builds `response`, and tells each step of that as an event."""

    def __init__(self, model: str, body: ResponseBody, offers: dict[str, _Offer], job: Job) -> None:
        self._offers, self._job, self._is_streamed = offers, job, body.stream
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._open: Json | None = None
        """The text or the reasoning that is being written."""
        self._unsent: list[bytes] = []
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        echoed |= {"reasoning", "temperature", "tool_choice", "tools", "top_p"}
        self.response: Json = {
            **{"id": new_id("resp_"), "object": "response", "created_at": int(time.time())},
            **{"model": model, "status": "in_progress", "output": self._items, "store": False},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(body, name) for name in echoed},
        }

    async def events(self, all_news: AsyncIterator[News]) -> AsyncIterator[bytes]:
        self._tell("created", response=self.response)
        self._tell("in_progress", response=self.response)
        async for news in all_news:
            for _, pieces in news:
                for piece in pieces:
                    self._add(piece)
            if not news:  # Codex gives up on a stream that has only comments
                self._tell("in_progress", response=self.response)
            yield self._taken()
        self._finish()
        yield self._taken()

    def failure(self, error: ApiError) -> bytes:
        problem = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        self.response |= {"status": "failed", "error": problem | {"message": str(error)}}
        self._tell("failed", response=self.response)
        return self._taken()

    def _add(self, piece: Piece) -> None:
        if piece.tool_call:
            return self._add_call(piece.tool_call)
        kind = "output_text" if piece.text else "reasoning_text"
        part = self._open if self._open and self._open["type"] == kind else self._begin(kind)
        part["text"] += (text := piece.text or piece.reasoning)
        self._tell_of_part(f"{kind}.delta", delta=text, **({"logprobs": []} if piece.text else {}))

    def _begin(self, kind: str) -> Json:
        part: Json = {"type": kind, "text": ""}
        if kind == "output_text":
            part["annotations"] = []
            self._begin_item("msg_", type="message", role="assistant", content=[])
        else:
            self._begin_item("rs_", type="reasoning", summary=[], content=[])
        self._items[-1]["content"].append(part)
        self._tell_of_part("content_part.added", part=part)
        self._open = part
        return part

    def _add_call(self, call: ToolCall) -> None:
        offer = self._offers[call.name]
        if offer.is_custom:
            kind, field, text = "custom_tool_call", "input", str(call.arguments.get("input", ""))
        else:
            kind, field = "function_call", "arguments"
            text = json.dumps(call.arguments, ensure_ascii=False)
        names = {"name": offer.name} | ({"namespace": offer.namespace} if offer.namespace else {})
        self._begin_item("fc_", type=kind, call_id=call.id, **names, **{field: ""})
        self._items[-1][field] = text
        self._tell_of_item(f"{kind}_{field}.delta", delta=text)
        self._tell_of_item(f"{kind}_{field}.done", name=offer.name, **{field: text})

    def _begin_item(self, prefix: str, **fields: Any) -> None:
        self._end_item("completed")
        self._items.append({"id": new_id(prefix), "status": "in_progress", **fields})
        self._tell("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _end_item(self, status: str) -> None:
        if (part := self._open) is not None:
            more: Json = {"logprobs": []} if part["type"] == "output_text" else {}
            self._tell_of_part(f"{part['type']}.done", text=part["text"], **more)
            self._tell_of_part("content_part.done", part=part)
            self._open = None
        if self._items:
            self._items[-1]["status"] = status
            self._tell("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _finish(self) -> None:
        usage, is_cut = self._job.usage, self._job.generations[0].answer.finish == "length"
        status = "incomplete" if is_cut else "completed"
        if not self._items:
            self._begin("output_text")
        self._end_item(status)
        self.response["status"] = status
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        self.response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": usage.output_details(),
            "total_tokens": usage.prompt + usage.completion,
        }
        self._tell(status, response=self.response)

    def _tell_of_part(self, kind: str, **fields: Any) -> None:
        self._tell_of_item(kind, content_index=0, **fields)

    def _tell_of_item(self, kind: str, **fields: Any) -> None:
        self._tell(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _tell(self, kind: str, **fields: Any) -> None:
        if self._is_streamed:
            head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
            self._unsent.append(named_event(head | fields))

    def _taken(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(events)
