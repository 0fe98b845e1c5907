"""What OpenAI's two completion APIs share: choices, logprobs, usage and their streams."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from bitlathe._chat.answers import Json, Piece
from bitlathe._chat.generation import Generation
from bitlathe._chat.planning import Options, Plan
from bitlathe._engine.sequence import Logprobs
from bitlathe._server import limits
from bitlathe._server.apis.fields import (
    Generating,
    Object,
    ResponseFormat,
    Stop,
    Stops,
    named,
    text_of,
)
from bitlathe._server.jobs import Job, News
from bitlathe._server.models import LanguageModel
from bitlathe._server.replies import PING, EventStream, event, new_id, reply

LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class _StreamOptions(Object):
    include_usage: bool = False


class _Prediction(Object):
    type: Literal["content"]
    content: str | list[Json]


class Choosing(Generating):
    choices: int | None = named("n", "n_cmpl", ge=1, le=limits.CHOICES_OF_A_PROMPT)
    best_of: int = 1
    max_tokens: int | None = named("max_completion_tokens", "max_tokens", "n_predict", ge=-1)
    stop: Stop | Stops = []
    stream_options: _StreamOptions = _StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: _Prediction | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def n(self) -> int:
        return self.choices or 1

    def choice_options(
        self, usual_tokens: int | None, top_logprobs: int | None, echoed: int | None = None
    ) -> Options:
        """`echoed` is how many of the likeliest tokens an echo lists, if it has logprobs."""
        if self.best_of not in (1, self.n):
            raise ValueError("best_of is not supported; leave it out")
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed")
        most = usual_tokens if self.max_tokens is None else self.max_tokens
        counts = [each for each in (self.prompt_logprobs, echoed) if each is not None]
        return self.options(
            self.response_format.format(),
            max_tokens=None if most == -1 else most,  # llama-server's for no limit
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            top_logprobs=top_logprobs,
            prompt_logprobs=max(counts, default=None),
            prediction=text_of(self.prediction.content, "prediction") if self.prediction else "",
        )


def bounded(plans: list[Plan], body: Choosing) -> list[Plan]:
    """Refuses too many logprobs. An answer of no given length ends where they would be."""
    options, left = plans[0].options, limits.LOGPROBS // body.n
    if options.prompt_logprobs is not None:
        left -= sum(len(plan.prompt) for plan in plans) * (options.prompt_logprobs + 1)
    if options.top_logprobs is not None and not body.stream and left >= 0:
        most = left // (options.top_logprobs + 1) // len(plans)
        if options.max_tokens is None and most:
            return [replace(plan, max_tokens=min(plan.max_tokens, most)) for plan in plans]
        left = most - max(plan.max_tokens for plan in plans)
    if left < 0:
        raise ValueError(
            f"the response could hold over {limits.LOGPROBS:,} logprobs; ask for fewer tokens, "
            "choices or alternatives"
        )
    return plans


class Choices(ABC):
    """One request's response. A subclass says how a choice looks."""

    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, model: LanguageModel, body: Choosing, job: Job) -> None:
        self._engine, self._body, self._job = model.engine, body, job
        self.bytes_of = model.engine.vocabulary.bytes_of
        kind = self.chunk_kind if body.stream else self.kind
        self._head = {"id": new_id(self.prefix), "object": kind, "created": int(time.time())}
        self._head["model"] = model.name
        self._begun: set[int] = set()

    @abstractmethod
    def whole(self, index: int, generation: Generation) -> Json: ...

    @abstractmethod
    def part(self, index: int, generation: Generation, pieces: list[Piece]) -> Json | None: ...

    def extras(self) -> Json:
        return {}

    def is_first(self, index: int) -> bool:
        return index not in self._begun

    def new_logprobs(
        self, index: int, generation: Generation, with_end: bool = False
    ) -> list[Logprobs]:
        """Those that no part has had. They are not kept, since a stream has no limit on them."""
        self._begun.add(index)
        entries, generation.logprobs = generation.logprobs, []
        return entries[:-1] if generation.has_end_token and not with_end else entries

    def prompt_logprobs(self, generation: Generation) -> Json:
        """In vLLM's form, if they were asked for."""
        if (count := self._body.prompt_logprobs) is None:
            return {}

        def entries() -> Iterator[Json | None]:
            yield None
            for chosen, *top in generation.sequence.prompt_logprobs:
                ranks = {token: rank for rank, (token, _) in enumerate(top, 1)}
                yield {
                    str(token): {
                        "logprob": max(value, LOWEST_LOGPROB),
                        "rank": ranks.get(token),
                        "decoded_token": self.bytes_of(token).decode(errors="replace"),
                    }
                    for token, value in (chosen, *top[:count])
                }

        return {"prompt_logprobs": entries()}

    async def respond(self, plans: Sequence[Plan]) -> Response:
        job, body = self._job, self._body
        if body.stream:
            news = await job.generate(self._engine, plans, body.n, True)
            return EventStream(self._events(news), lambda error: event(error.for_openai()))
        await job.complete(self._engine, plans, body.n)
        choices = (self.whole(*each) for each in enumerate(job.generations))
        return await reply(self._head | {"choices": choices, **self._usage(), **self.extras()})

    async def _events(self, all_news: AsyncIterator[News]) -> AsyncIterator[bytes]:
        async for news in all_news:
            if any(self._is_large(index) for index, _ in news):
                yield await asyncio.to_thread(self._chunks, news)
            else:
                yield self._chunks(news) if news else PING
        if self._body.stream_options.include_usage:
            yield event(self._head | {"choices": [], **self._usage()})
        yield b"data: [DONE]\n\n"

    def _is_large(self, index: int) -> bool:
        return self.is_first(index) and bool(self._job.generations[index].sequence.prompt_logprobs)

    def _chunks(self, news: News) -> bytes:
        parts = (self.part(index, self._job.generations[index], pieces) for index, pieces in news)
        return b"".join(event(self._head | {"choices": [part]}) for part in parts if part)

    def _usage(self) -> Json:
        usage = self._job.usage
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": usage.output_details(),
        }
        return {"usage": counts}
