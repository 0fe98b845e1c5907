"""The server's socket, threads and signals."""

from __future__ import annotations

import asyncio
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import uvicorn
from starlette.types import ASGIApp

from bitlathe._server import limits
from bitlathe._server.connections import Connection
from bitlathe._server.errors import shutting_down
from bitlathe._server.jobs import Jobs

_TICK_SECONDS = 0.25
"""How often the deadlines are checked."""
_SWITCH_SECONDS = 0.001
"""Each call to a socket gives up the interpreter, and by default may wait 5 ms to have it back.
Windows cannot wait for less than this."""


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


def run(app: ASGIApp, jobs: Jobs, listener: socket.socket, ready: Callable[[str], None]) -> None:
    """Serves until SIGTERM or SIGINT. `ready` gets the base URL once clients can connect."""
    config = uvicorn.Config(
        app,
        http=Connection,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_level="error",
        proxy_headers=False,
        timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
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
        deadline = time.monotonic() + (0 if jobs.is_stopping else limits.GRACE_SECONDS)
        jobs.is_stopping = server.should_exit = True

    async def serve() -> None:
        serving = asyncio.create_task(server.serve([listener]))
        while not serving.done():
            await asyncio.wait([serving], timeout=_TICK_SECONDS)
            now = time.monotonic()
            for job in jobs.admitted:
                job.tick(now)
                if now >= deadline:
                    job.abort(shutting_down())
            for connection in list(server.server_state.connections):
                assert isinstance(connection, Connection)
                connection.tick(now)
                if now >= deadline + 1:  # it has had time to read that error
                    connection.transport.abort()
        await serving

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    _allow_files(2 * limits.CONNECTIONS + config.backlog)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # or each full collection would walk torch and transformers, and stall every stream
    with ThreadPoolExecutor(1, "bitlathe-http") as thread:
        http = thread.submit(asyncio.run, serve())
        try:
            ready(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            jobs.worker.run(lambda: not http.done())
        finally:
            stop()
        http.result()
    jobs.preparing.shutdown(cancel_futures=True)


def _allow_files(count: int) -> None:
    """Each connection is an open file, and some systems allow a process only 256 at first."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            with suppress(ValueError, OSError):
                wanted = count if hard < 0 else min(count, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
