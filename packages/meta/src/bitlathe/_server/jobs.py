"""The requests that have been admitted, and each one's work on the other threads."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.types import Receive

from bitlathe._chat.answers import Piece
from bitlathe._chat.generation import Generation
from bitlathe._chat.planning import Plan
from bitlathe._chat.text_engine import TextEngine
from bitlathe._engine.sequence import Token
from bitlathe._server import limits
from bitlathe._server.errors import ApiError, bad_request, failure, queue_full, shutting_down
from bitlathe._server.worker import Worker

_T = TypeVar("_T")
_PREPARING_THREADS = 4
_TOKENS_AT_ONCE = 32
"""Of one request, that are read before other requests get a turn."""
_SECONDS_BETWEEN_CHUNKS = 0.02
"""Tokens that come faster share a chunk. Each chunk takes a core from the model for 0.3 ms."""

News = list[tuple[int, list[Piece]]]
"""For each answer that has moved, its place in `Job.generations` and its new pieces."""


@dataclass
class Usage:
    """In tokens. A prompt counts once, however many choices it has."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
    drafted: int = 0
    accepted: int = 0

    def output_details(self) -> dict[str, int]:
        return {"reasoning_tokens": self.reasoning, **self.predictions()}

    def predictions(self) -> dict[str, int]:
        """By OpenAI's names. Every drafted token counts as predicted."""
        return {
            "accepted_prediction_tokens": self.accepted,
            "rejected_prediction_tokens": self.drafted - self.accepted,
        }


class Jobs:
    """Takes up to `parallel + queue` answers, running or waiting."""

    def __init__(self, worker: Worker, parallel: int, queue: int) -> None:
        self.worker, self._parallel, self._capacity = worker, parallel, parallel + queue
        self.admitted: set[Job] = set()
        self.is_stopping = False
        self.preparing = ThreadPoolExecutor(_PREPARING_THREADS, "bitlathe-prompts")

    @property
    def load(self) -> int:
        return sum(job.load for job in self.admitted)

    def share(self, job: Job) -> int:
        """The most answers of that request at a time, so that it leaves room for others."""
        return max(1, (self._parallel - self.load + job.load) * 3 // 4)

    def admit(self, receive: Receive) -> Job:
        if self.is_stopping:
            raise shutting_down()
        if self.load >= self._capacity:
            raise queue_full()
        return Job(self, receive)


class Job:
    """One request's work, until its response ends or its client leaves."""

    def __init__(self, jobs: Jobs, receive: Receive) -> None:
        self.model = ""
        self.generations: list[Generation] = []
        self.input_tokens = 0
        """Of a request that generates nothing."""
        self.error: ApiError | None = None
        self._jobs, self._loop = jobs, asyncio.get_running_loop()
        self._running: dict[int, Generation] | None = None
        self._choices = 1
        self._has_news = asyncio.Event()
        self._is_woken = False
        self._last_progress = self._last_turn = time.monotonic()
        self._watcher = asyncio.create_task(self._watch(receive))
        jobs.admitted.add(self)

    @property
    def load(self) -> int:
        """A finished answer holds no place, even if its client has yet to read it."""
        if self._running is None:
            return 1
        return sum(not each.sequence.is_over for each in self._running.values())

    @property
    def usage(self) -> Usage:
        usage = Usage(self.input_tokens)
        for index, each in enumerate(self.generations):
            if index % self._choices == 0:
                usage.prompt += each.answer.prompt_tokens
                usage.cached += each.answer.cached_tokens
            usage.completion += len(each.answer.tokens)
            usage.reasoning += each.reasoning_tokens
            usage.drafted += each.sequence.drafted_tokens
            usage.accepted += each.sequence.accepted_tokens
        return usage

    def abort(self, error: ApiError) -> None:
        self.error = self.error or error
        for generation in (self._running or {}).values():
            generation.cancel()
        self._has_news.set()

    def close(self) -> None:
        self.abort(_client_left())
        self._watcher.cancel()
        self._jobs.admitted.discard(self)
        # These refer to this job, and would wait for the garbage collector.
        self.generations, self._running, self.error = [], {}, None

    def tick(self, now: float) -> None:
        if now - self._last_progress > limits.PROGRESS_SECONDS:
            message = f"the request got no further in {limits.PROGRESS_SECONDS:g} s"
            self.abort(ApiError(503, message, "timeout"))
        elif now - self._last_turn > limits.PING_SECONDS:
            self._has_news.set()

    async def prepare(self, function: Callable[[], _T]) -> _T:
        """Runs it beside the event loop. A ValueError is the client's fault."""
        try:
            return await self._result(self._jobs.preparing.submit(function))
        except ValueError as error:
            # They hold the error, and so would keep a refused body for the garbage collector.
            traceback.clear_frames(error.__traceback__)
            raise bad_request(error) from None

    async def compute(self, function: Callable[[], _T]) -> _T:
        """Runs it on the models' thread."""
        future: Future[_T] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(failure(error))

        self._jobs.worker.calls.put(call)
        return await self._result(future)

    async def generate(
        self, engine: TextEngine, plans: Sequence[Plan], choices: int, is_streamed: bool
    ) -> AsyncIterator[News]:
        """Answers each plan `choices` times. Empty news means that it has long been silent.

        It returns once there is news, so that a refusal can still be the response's status.
        """
        self._choices = choices
        if grammar := plans[0].grammar:
            await self.prepare(partial(engine.grammars.compile, grammar))
        news = self._news(engine, plans, is_streamed)
        first = await anext(news)

        async def all_news() -> AsyncIterator[News]:
            yield first
            async for each in news:
                yield each

        return all_news()

    async def complete(self, engine: TextEngine, plans: Sequence[Plan], choices: int) -> None:
        async for _ in await self.generate(engine, plans, choices, False):
            pass

    async def _news(
        self, engine: TextEngine, plans: Sequence[Plan], is_streamed: bool
    ) -> AsyncIterator[News]:
        running: dict[int, Generation] = {}
        self._running, total = running, len(plans) * self._choices
        # Without a stream or a stop string, nobody needs each token at once.
        is_eager = is_streamed or bool(plans[0].options.stop)
        while running or len(self.generations) < total:
            while (index := len(self.generations)) < total and len(running) < self._jobs.share(
                self
            ):
                self._check()
                plan, choice = divmod(index, self._choices)
                generation = engine.prepare(plans[plan], choice, self._notifier(is_eager))
                self.generations.append(running.setdefault(index, generation))
                self._jobs.worker.calls.put(partial(engine.scheduler.add, generation.sequence))
            if any(each.has_news for each in running.values()):
                await asyncio.sleep(0)
                self._check()
            else:
                await self._wait()
            most = max(1, _TOKENS_AT_ONCE // len(running))
            try:
                news = [(at, it.read(most)) for at, it in running.items() if it.has_news]
            except Exception as error:
                self.abort(failure(error))
                self._check()
            for index, _ in news:
                if running[index].answer.finish:
                    del running[index]
            # A long tool call gives no pieces until it ends, and its stream must not fall silent.
            news = [(at, it) for at, it in news if it or at not in running or running[at].logprobs]
            now = time.monotonic()
            if news or now - self._last_turn > limits.PING_SECONDS:
                self._last_turn = now
                yield news

    def _notifier(self, is_eager: bool) -> Callable[[Token | Exception], None]:
        count, due = 0, 0.0

        def notify(token: Token | Exception) -> None:
            nonlocal count, due
            count += 1
            now = self._last_progress = self._jobs.worker.last_progress = time.monotonic()
            is_last = isinstance(token, Exception) or token.finish
            is_due = now >= due if is_eager else count % _TOKENS_AT_ONCE == 0
            if not self._is_woken and (is_last or is_due):
                self._is_woken, due = True, now + _SECONDS_BETWEEN_CHUNKS
                with suppress(RuntimeError):  # the loop has closed, at the end of the process
                    self._loop.call_soon_threadsafe(self._wake)

        return notify

    def _wake(self) -> None:
        self._is_woken = False
        self._has_news.set()

    async def _result(self, future: Future[_T]) -> _T:
        waited = asyncio.wrap_future(future)
        waited.add_done_callback(lambda _: self._has_news.set())
        try:
            while not waited.done():
                await self._wait()
            self._last_progress = time.monotonic()
            return waited.result()
        finally:
            if not waited.cancel() and not waited.cancelled():
                waited.exception()  # or asyncio would log it, if the client has left

    async def _wait(self) -> None:
        self._check()
        await self._has_news.wait()
        self._has_news.clear()
        self._check()

    def _check(self) -> None:
        if self.error is not None:
            raise self.error

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.abort(_client_left())


def _client_left() -> ApiError:
    return ApiError(499, "the client has left")
