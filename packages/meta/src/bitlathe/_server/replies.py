"""A response: one JSON value, or a stream of server-sent events."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bitlathe._chat.answers import Json
from bitlathe._server.errors import ApiError

PING = b": ping\n\n"
"""A comment, which clients pass over."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


async def reply(content: Json) -> Response:
    """A large list should be a generator. It then never exists whole, and other threads run."""
    return Response(await asyncio.to_thread(to_json, content), media_type="application/json")


def event(content: Json) -> bytes:
    return b"data: %b\n\n" % to_json(content)


def named_event(content: Json) -> bytes:
    return b"event: %b\n%b" % (content["type"].encode(), event(content))


class EventStream(Response):
    """`last_event` tells the client of an error that comes after the status."""

    media_type = "text/event-stream"

    def __init__(
        self, events: AsyncIterator[bytes], last_event: Callable[[ApiError], bytes]
    ) -> None:
        self.status_code, self._events, self._last_event = 200, events, last_event
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last = b""
        try:
            async for events in self._events:
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except ApiError as error:
            scope["failure"], last = error.status, self._last_event(error)
        await send({"type": "http.response.body", "body": last})
