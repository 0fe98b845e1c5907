"""/v1/chat/completions and /v1/completions."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import fields, replace
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive

from bitlathe._chat import tool_calls
from bitlathe._chat.answers import Answer, Piece, Request
from bitlathe._chat.engine import Engine
from bitlathe._chat.prompts import Prompter
from bitlathe._engine.sampling import Sampling
from bitlathe._server import schemas
from bitlathe._server.choices import ChatChoice, Json, TextChoice
from bitlathe._server.errors import ApiError
from bitlathe._server.worker import Job, Worker

_Plan = Sequence[tuple[Request, ChatChoice | TextChoice]]
_COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions. A chat's is the rest of the context."""


class Completions:
    def __init__(self, name: str, prompter: Prompter, engine: Engine, worker: Worker) -> None:
        self._name, self._prompter, self._engine, self._worker = name, prompter, engine, worker
        self._markers = tool_calls.marker_tokens(prompter.tokenizer)

    async def chat(self, body: schemas.Chat, receive: Receive) -> Response:
        job = self._worker.admit(receive, body.n)
        plan = await job.tokenize(lambda: self._plan_chat(body))
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return await self._respond(job, body, plan, self._head("chatcmpl", kind))

    async def text(self, body: schemas.Completion, receive: Receive) -> Response:
        job = self._worker.admit(receive, body.n * len(schemas.each_text(body.prompt)))
        plan = await job.tokenize(lambda: self._plan_text(body))
        return await self._respond(job, body, plan, self._head("cmpl", "text_completion"))

    def _plan_chat(self, body: schemas.Chat) -> _Plan:
        tokenizer = self._prompter.tokenizer
        self._prompter.check_has_template()
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
        if body.tool_choice == "none":
            tools = []
        if tools:
            tool_calls.check_takes_tools(tokenizer, tools)
        prompt = self._prompter.chat(
            [message.for_template() for message in body.messages],
            tools or None,
            **body.chat_template_kwargs.model_dump(exclude_none=True),
        )
        requests = self._requests(
            body,
            prompt,
            body.max_completion_tokens or body.max_tokens or self._prompter.context,
            top_logprobs=body.top_logprobs if body.logprobs else None,
            shown_special=self._markers if tools else (),
        )
        most_calls = None if body.parallel_tool_calls else 1
        plan = []
        for index, request in enumerate(requests):
            reader = tool_calls.make_reader(tokenizer, tools, prompt) if tools else None
            plan.append((request, ChatChoice(index, reader, most_calls, body.logprobs)))
        return plan

    def _plan_text(self, body: schemas.Completion) -> _Plan:
        plan: list[tuple[Request, TextChoice]] = []
        for given in schemas.each_text(body.prompt):
            is_text = isinstance(given, str)
            prompt = self._prompter.text(given) if is_text else self._prompter.checked(given)
            text = given if is_text else self._engine.vocabulary.decode(prompt)
            most = body.max_tokens or _COMPLETION_TOKENS
            options = {"top_logprobs": body.logprobs, "continues_text": True}
            for request in self._requests(body, prompt, most, **options):
                echo = text if body.echo else ""
                choice = TextChoice(len(plan), echo, len(text), body.logprobs is not None)
                plan.append((request, choice))
        return plan

    def _requests(
        self, body: schemas.Generation, prompt: list[int], most_tokens: int, **options: Any
    ) -> list[Request]:
        self._prompter.check_tokens("logit_bias", list(body.logit_bias))
        asked = {field.name: getattr(body, field.name) for field in fields(Sampling)}
        asked["top_k"] = body.top_k and max(body.top_k, 0)  # other servers' -1 keeps every token
        sampling = Sampling.for_model(self._engine.model.generation_config, **asked)
        return [
            Request(
                prompt,
                min(most_tokens, self._prompter.context - len(prompt)),
                sampling if body.seed is None else replace(sampling, seed=body.seed + index),
                stop=[body.stop] if isinstance(body.stop, str) else body.stop,
                ignores_end=body.ignore_eos,
                **options,
            )
            for index in range(body.n)
        ]

    def _head(self, prefix: str, kind: str) -> Json:
        identity = f"{prefix}-{secrets.token_hex(12)}"
        return {"id": identity, "object": kind, "created": int(time.time()), "model": self._name}

    async def _respond(
        self, job: Job, body: schemas.Generation, plan: _Plan, head: Json
    ) -> Response:
        if body.stream:
            events = self._events(job, body, plan, head)
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(events, media_type="text/event-stream", headers=headers)
        pieces: list[list[Piece]] = [[] for _ in plan]
        async for news in job.generate(self._engine, [request for request, _ in plan], False):
            for index, piece in news:
                pieces[index].append(piece)
        choices = [choice.render(own, False) for (_, choice), own in zip(plan, pieces, strict=True)]
        return JSONResponse(head | {"choices": choices, "usage": _usage(job.answers, body.n)})

    async def _events(
        self, job: Job, body: schemas.Generation, plan: _Plan, head: Json
    ) -> AsyncIterator[str]:
        try:
            async for news in job.generate(self._engine, [request for request, _ in plan], True):
                choices = (plan[index][1].render([piece], True) for index, piece in news)
                yield "".join(_event(head | {"choices": [choice]}) for choice in choices)
        except ApiError as error:
            yield _event(error.body())
            return
        if body.stream_options.include_usage:
            yield _event(head | {"choices": [], "usage": _usage(job.answers, body.n)})
        yield "data: [DONE]\n\n"


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _usage(answers: list[Answer], per_prompt: int) -> Json:
    firsts = answers[::per_prompt]
    prompt = sum(len(answer.request.prompt) for answer in firsts)
    completion = sum(len(answer.tokens) for answer in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
    }
