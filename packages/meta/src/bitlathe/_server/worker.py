"""The model's thread, and the requests that have been admitted to it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from starlette.types import Receive

from bitlathe._chat.answers import Answer, Piece, Request
from bitlathe._chat.engine import Engine
from bitlathe._server.errors import ApiError, bad_request, failure

_T = TypeVar("_T")
_IDLE_SECONDS = 0.1


class Worker:
    """Takes up to `capacity` sequences, running or waiting. An embedding model has no engine."""

    def __init__(self, engine: Engine | None, capacity: int) -> None:
        self.engine, self.capacity = engine, capacity
        self.jobs: set[Job] = set()
        self.is_stopping = False
        self.calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.tokenizing = ThreadPoolExecutor(1, "bitlathe-tokenizer")

    @property
    def load(self) -> int:
        return sum(job.size for job in self.jobs)

    def run(self, is_needed: Callable[[], bool]) -> None:
        """The loop of the model's thread."""
        engine = self.engine
        while is_needed():
            with suppress(Empty):
                self.calls.get(not (engine and engine.scheduler.is_busy), _IDLE_SECONDS)()
                while not self.calls.empty():
                    self.calls.get()()
            if engine and engine.scheduler.is_busy:
                engine.scheduler.step()

    def admit(self, receive: Receive, size: int = 1) -> Job:
        if self.is_stopping:
            raise shutting_down()
        if size > self.capacity:
            raise ApiError(400, f"there are too many choices; ask for {self.capacity} at most")
        if self.load + size > self.capacity:
            raise ApiError(429, "the server's queue is full; try again soon", "queue_full")
        return Job(self, receive, size)


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", "shutting_down")


class Job:
    """One request's work. It holds its place until the response ends or the client leaves."""

    def __init__(self, worker: Worker, receive: Receive, size: int) -> None:
        self.size = size
        self.answers: list[Answer] = []
        self._worker, self._loop = worker, asyncio.get_running_loop()
        self._pieces: deque[tuple[int, Piece]] = deque()
        self._has_news = asyncio.Event()
        self._error: ApiError | None = None
        self._watcher = asyncio.create_task(self._watch(receive))
        worker.jobs.add(self)

    def abort(self, error: ApiError) -> None:
        self._error = self._error or error
        for answer in self.answers:
            answer.is_cancelled = True
        self._has_news.set()

    async def tokenize(self, function: Callable[[], _T]) -> _T:
        """Runs it on the tokenizer's thread. A ValueError is the client's fault."""
        try:
            return await self._result(self._worker.tokenizing.submit(function))
        except ValueError as error:
            raise bad_request(error) from None

    async def compute(self, function: Callable[[], _T]) -> _T:
        """Runs it on the model's thread."""
        future: Future[_T] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(failure(error))

        self._worker.calls.put(call)
        return await self._result(future)

    async def generate(
        self, engine: Engine, requests: list[Request], is_streamed: bool
    ) -> AsyncIterator[list[tuple[int, Piece]]]:
        """The pieces that have come since the last time, each with the place of its request."""

        def listen(index: int, piece: Piece | Exception) -> None:
            if isinstance(piece, Exception):
                self._loop.call_soon_threadsafe(self.abort, failure(piece))
                return
            self._pieces.append((index, piece))
            if is_streamed or piece.finish:
                with suppress(RuntimeError):  # the loop has closed, at the end of the process
                    self._loop.call_soon_threadsafe(self._has_news.set)

        self._check()
        self.answers = [
            Answer(request, engine.vocabulary, partial(listen, index))
            for index, request in enumerate(requests)
        ]
        answers, unfinished = self.answers, len(requests)
        self._worker.calls.put(lambda: [engine.scheduler.add(it) for it in answers])
        while unfinished:
            await self._news()
            pieces = [self._pieces.popleft() for _ in range(len(self._pieces))]
            unfinished -= sum(piece.finish is not None for _, piece in pieces)
            yield pieces

    async def _result(self, future: Future[_T]) -> _T:
        waited: Any = asyncio.wrap_future(future)
        waited.add_done_callback(lambda _: self._has_news.set())
        try:
            while not waited.done():
                await self._news()
            result: _T = waited.result()
            return result
        finally:
            waited.cancel()

    async def _news(self) -> None:
        self._check()
        await self._has_news.wait()
        self._has_news.clear()
        self._check()

    def _check(self) -> None:
        if self._error is not None:
            raise self._error

    async def _watch(self, receive: Receive) -> None:
        try:
            # ASGI says "disconnect" at the end of a response, too.
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            self.abort(ApiError(400, "the client has left"))
            self._worker.jobs.discard(self)
            self.answers = []  # they refer to this job, and would wait for the garbage collector
