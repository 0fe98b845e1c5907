"""What a request leaves behind."""

import asyncio
import gc
import weakref

from bitlathe._server.errors import ApiError
from bitlathe._server.jobs import Jobs
from bitlathe._server.worker import Worker


def test_a_refused_body_is_freed_without_the_garbage_collector():
    jobs, bodies = Jobs(Worker(None), 1, 1), []

    def refuse():
        body = {"large"}
        bodies.append(weakref.ref(body))
        raise ValueError("no")

    async def status():
        try:
            await jobs.admit(asyncio.Event().wait).prepare(refuse)
        except ApiError as error:
            return error.status

    gc.disable()
    try:
        with jobs.preparing:
            assert asyncio.run(status()) == 400
        assert bodies[0]() is None
    finally:
        gc.enable()
