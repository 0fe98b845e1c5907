"""The server's socket, threads and signals."""

from __future__ import annotations

import asyncio
import gc
import os
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import uvicorn
from fastapi import FastAPI

from bitlathe._server.worker import Worker, shutting_down

_GRACE_SECONDS = 3
"""After a signal, for the answers in flight. Container runtimes kill after ten."""
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep an idle connection, or they may send on one just as it is closed."""


def bind(host: str, port: int) -> socket.socket:
    """Claims the address, so that a taken port is found before the model loads."""
    with ExitStack() as stack:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
            )[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            if os.name == "posix":  # on Windows this would let two servers share a port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise _unavailable(host, port, error) from None
        stack.pop_all()
    return listener


def _unavailable(host: str, port: int, error: Exception) -> OSError:
    return OSError(
        f"serve: cannot listen on {host} port {port} ({error}); give another --host or --port"
    )


def run(
    app: FastAPI, worker: Worker, listener: socket.socket, ready: Callable[[str], None]
) -> None:
    """Serves until SIGTERM or SIGINT. `ready` gets the base URL once clients can connect."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS + 2,
    )
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(config.backlog)
    except OSError as error:  # two servers that start together can both bind the port
        raise _unavailable(host, port, error) from None
    server = uvicorn.Server(config)
    deadline = float("inf")

    def stop(*_: object) -> None:
        nonlocal deadline
        deadline = time.monotonic() + (0 if worker.is_stopping else _GRACE_SECONDS)
        worker.is_stopping = server.should_exit = True

    async def serve() -> None:
        serving = asyncio.create_task(server.serve([listener]))
        while not serving.done():
            await asyncio.wait([serving], timeout=0.1)
            if time.monotonic() >= deadline:
                for job in worker.jobs:
                    job.abort(shutting_down())
        await serving

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    gc.freeze()  # or each full collection would walk torch and transformers, and stall every stream
    with ThreadPoolExecutor(1, "bitlathe-http") as thread:
        http = thread.submit(asyncio.run, serve())
        try:
            ready(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            worker.run(lambda: not http.done())
        finally:
            stop()
        http.result()
