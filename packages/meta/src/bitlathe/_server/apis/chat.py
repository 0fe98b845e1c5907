"""/v1/chat/completions"""

from __future__ import annotations

import json

from pydantic import Field
from starlette.responses import Response

from bitlathe._chat.answers import Json, Piece, ToolCall
from bitlathe._chat.generation import Generation
from bitlathe._chat.planning import Chat, Plan
from bitlathe._server.apis.choices import LOWEST_LOGPROB, Choices, Choosing, bounded
from bitlathe._server.apis.fields import Chatting, Messages, Reasoning, Tools
from bitlathe._server.jobs import Job
from bitlathe._server.models import LanguageModel


class ChatBody(Choosing, Chatting):
    messages: Messages
    tools: Tools = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)


async def create(model: LanguageModel, body: ChatBody, job: Job) -> Response:
    return await _Choices(model, body, job).respond(await job.prepare(lambda: _plans(model, body)))


def _plans(model: LanguageModel, body: ChatBody) -> list[Plan]:
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true")
    if body.add_generation_prompt == body.continue_final_message:
        raise ValueError("add_generation_prompt must be the opposite of continue_final_message")
    chat = Chat(
        body.messages,
        body.tools,
        body.tool_choice,
        body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort or body.reasoning.effort,
        reasoning_budget=body.budget,
        variables=body.chat_template_kwargs,
        continues=body.continue_final_message,
    )
    options = body.choice_options(None, body.top_logprobs if body.logprobs else None)
    return bounded([model.engine.planner.chat(chat, options)], body)


class _Choices(Choices):
    prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def whole(self, index: int, generation: Generation) -> Json:
        answer = generation.answer
        message = answer.message
        if answer.tool_calls:
            calls = list(map(_call, answer.tool_calls))
            message |= {"content": answer.text or None, "tool_calls": calls}
        return self._choice(index, generation) | {"message": message}

    def part(self, index: int, generation: Generation, pieces: list[Piece]) -> Json | None:
        delta: Json = {"role": "assistant", "content": ""} if self.is_first(index) else {}
        if text := "".join(piece.text for piece in pieces):
            delta["content"] = text
        if reasoning := "".join(piece.reasoning for piece in pieces):
            delta["reasoning_content"] = reasoning
        if calls := [piece.tool_call for piece in pieces if piece.tool_call]:
            numbered = enumerate(calls, len(generation.answer.tool_calls) - len(calls))
            delta["tool_calls"] = [{"index": at, **_call(call)} for at, call in numbered]
        choice = self._choice(index, generation) | {"delta": delta}
        return choice if delta or choice["finish_reason"] or choice["logprobs"] else None

    def extras(self) -> Json:
        return self.prompt_logprobs(self._job.generations[0])

    def _choice(self, index: int, generation: Generation) -> Json:
        answer, entries = generation.answer, self.new_logprobs(index, generation)
        logprobs = None
        if generation.plan.options.top_logprobs is not None:
            content = (
                self._entry(*chosen) | {"top_logprobs": [self._entry(*each) for each in top]}
                for chosen, *top in entries
            )
            logprobs = {"content": content}
        finish = "tool_calls" if answer.tool_calls and answer.finish == "stop" else answer.finish
        return {"index": index, "logprobs": logprobs, "finish_reason": finish}

    def _entry(self, token: int, value: float) -> Json:
        spelt = self.bytes_of(token)
        text, value = spelt.decode(errors="replace"), max(value, LOWEST_LOGPROB)
        return {"token": text, "logprob": value, "bytes": list(spelt)}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
