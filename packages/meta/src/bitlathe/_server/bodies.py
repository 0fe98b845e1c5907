"""Reading and parsing a request's body, within limits."""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from bitlathe._server import limits
from bitlathe._server.errors import ApiError, queue_full


class Bodies:
    def __init__(self) -> None:
        self._bytes = 0
        self._large = asyncio.Lock()

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts against the limit for all of them until the block ends.

        Large ones take turns, since parsing holds the interpreter, and so stops every stream.
        """
        if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
            raise _too_large()
        body = bytearray()
        try:
            try:
                await asyncio.wait_for(self._fill(body, request), limits.REQUEST_SECONDS)
            except ClientDisconnect:
                raise ApiError(499, "the client has left") from None
            except asyncio.TimeoutError:
                message = f"the body did not arrive in {limits.REQUEST_SECONDS:g} s"
                raise ApiError(408, message, "timeout") from None
            async with self._large if len(body) > limits.SMALL_BODY_BYTES else nullcontext():
                yield body
        finally:
            self._bytes -= len(body)
            body.clear()

    async def _fill(self, body: bytearray, request: Request) -> None:
        async for part in request.stream():
            body += part
            self._bytes += len(part)
            if len(body) > limits.BODY_BYTES:
                raise _too_large()
            if len(body) > limits.SMALL_BODY_BYTES and self._bytes > limits.ALL_BODIES_BYTES:
                raise queue_full()


def parse(body: bytearray) -> dict[str, Any]:
    data = bytes(body).removeprefix(codecs.BOM_UTF8)
    if data.count(b"[") + data.count(b"{") > limits.BODY_BRACKETS:
        raise _too_large(f"{limits.BODY_BRACKETS:,} lists and objects")
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ValueError(f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("the body must be a JSON object")
    return value


def _too_large(limit: str = "") -> ApiError:
    limit = limit or f"{limits.BODY_BYTES:,} bytes"
    return ApiError(413, f"the body has over {limit}", "request_too_large")
