"""A log line for each request, and Prometheus' metrics. Neither holds any of a client's text."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from queue import Full, Queue
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bitlathe._server.jobs import Job, Jobs

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_POLLED = ("/health", "/metrics")
_MOST_LINES = 1000


class Monitor(Collector):
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "bitlathe_requests", "Finished requests.", ["route", "status"], registry=registry
        )
        self._tokens = Counter(
            "bitlathe_tokens", "Tokens of finished requests.", ["model", "kind"], registry=registry
        )
        options: dict[str, Any] = {"registry": registry, "buckets": _BUCKETS}
        self._seconds = Histogram(
            "bitlathe_request_seconds", "A request's whole time.", ["route"], **options
        )
        self._first_token = Histogram(
            "bitlathe_first_token_seconds", "The time to a request's first token.", **options
        )
        # Nobody may be reading stderr, and a full pipe must not stop the server.
        self._lines: Queue[str] = Queue(_MOST_LINES)
        threading.Thread(target=self._write, name="bitlathe-log", daemon=True).start()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("bitlathe_in_flight", "Places in use.", self._jobs.load)
        if (scheduler := self._jobs.worker.scheduler) is not None:
            stats = scheduler.stats()
            for name, meaning, value in (
                ("running", "Answers in the batch.", stats.running),
                ("waiting", "Answers that wait for the batch.", stats.waiting),
                ("cache_bytes", "The cache's size.", stats.cache_bytes),
                ("cache_used_bytes", "The part of the cache in use.", stats.cache_used_bytes),
            ):
                yield GaugeMetricFamily(f"bitlathe_{name}", meaning, value)
            meaning = "Answers that were set aside for lack of cache."
            yield CounterMetricFamily("bitlathe_preemptions", meaning, stats.preemptions)

    def watching(self, app: ASGIApp) -> ASGIApp:
        """It also closes the request's job, if that was put in the scope."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            started, status = time.perf_counter(), 500

            async def note_status(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, note_status)
            finally:
                job = scope.pop("job", None)
                try:
                    self._record(scope, scope.get("failure", status), started, job)
                finally:
                    if job is not None:
                        job.close()

        return watched

    def _record(self, scope: Scope, status: int, started: float, job: Job | None) -> None:
        # A path that no route has is the client's text.
        route = getattr(scope.get("route"), "path", "other")
        seconds = time.perf_counter() - started
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        if route in _POLLED and status == 200:
            return
        client = (scope.get("client") or ["-"])[0]
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        fields = [now, client, route, str(status), f"{seconds:.3f}s"]
        if job is not None and job.model:
            fields.append(f"model={job.model}")
            for kind, count in asdict(job.usage).items():
                self._tokens.labels(job.model, kind).inc(count)
                fields += [f"{kind}={count}"] * bool(count)
            if job.generations and (first := job.generations[0].sequence).tokens:
                self._first_token.observe(waited := first.first_token_time - started)
                fields.append(f"first_token={waited:.3f}s")
        with suppress(Full):
            self._lines.put_nowait(" ".join(fields) + "\n")

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            with suppress(OSError):  # not through sys.stderr, whose lock the exit would wait for
                os.write(2, line.encode(errors="replace"))
