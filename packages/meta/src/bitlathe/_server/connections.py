"""Deadlines for clients that send or read too slowly, which uvicorn would wait for without end."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from bitlathe._server import limits


class Connection(H11Protocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._idle_since = time.monotonic()
        self._idle_seconds = limits.REQUEST_SECONDS
        self._paused_since: float | None = None
        self._paused_seconds = 0.0

    @property
    def is_idle(self) -> bool:
        """Whether it has no whole request head to answer."""
        return (self.cycle is None or self.cycle.response_complete) and self._paused_since is None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > limits.CONNECTIONS:
            idle = [it for it in self.connections if isinstance(it, Connection) and it.is_idle]
            oldest = min(idle, key=lambda each: each._idle_since)  # at worst, this one
            self.connections.discard(oldest)
            oldest.transport.abort()

    def on_response_complete(self) -> None:
        self._idle_since, self._paused_seconds = time.monotonic(), 0.0
        self._idle_seconds = limits.KEEP_ALIVE_SECONDS + limits.REQUEST_SECONDS
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._paused_since = time.monotonic()
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._paused_since is not None:
            self._paused_seconds += time.monotonic() - self._paused_since
        self._paused_since = None
        super().resume_writing()

    def tick(self, now: float) -> None:
        paused = self._paused_seconds + now - (self._paused_since or now)
        is_late = self.is_idle and now - self._idle_since > self._idle_seconds
        if is_late or paused > limits.UNREAD_SECONDS:
            self.transport.abort()
