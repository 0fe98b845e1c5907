"""The routes, and the checks that every request passes: its source, key, size and model."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import PurePath
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from bitlathe._chat.answers import Json
from bitlathe._server import bodies, limits
from bitlathe._server.access import Access
from bitlathe._server.apis import chat, completions, embeddings, messages, rerank, responses
from bitlathe._server.apis.fields import Body
from bitlathe._server.errors import ApiError, shutting_down
from bitlathe._server.jobs import Job, Jobs
from bitlathe._server.models import Embedder, LanguageModel, Reranker, Served
from bitlathe._server.monitoring import Monitor

_APIS: dict[str, tuple[type, type[Body], Callable[[Any, Any, Job], Awaitable[Response]]]] = {
    "/v1/chat/completions": (LanguageModel, chat.ChatBody, chat.create),
    "/v1/completions": (LanguageModel, completions.CompletionBody, completions.create),
    "/v1/responses": (LanguageModel, responses.ResponseBody, responses.create),
    "/v1/responses/input_tokens": (LanguageModel, responses.ResponseBody, responses.count),
    "/v1/messages": (LanguageModel, messages.MessageBody, messages.create),
    "/v1/messages/count_tokens": (LanguageModel, messages.MessageBody, messages.count),
    "/v1/embeddings": (Embedder, embeddings.EmbeddingBody, embeddings.create),
    "/v1/rerank": (Reranker, rerank.RerankBody, rerank.create),
}
"""For each path: the kind of model that answers, the body, and the handler."""


def make_app(models: Sequence[Served], jobs: Jobs, access: Access) -> ASGIApp:
    monitor = Monitor(jobs)
    routes = _Routes(models, jobs, access, monitor)
    app: ASGIApp = Starlette(
        routes=[
            Route("/health", routes.health),
            Route("/metrics", routes.metrics),
            Route("/v1/models", routes.cards),
            Route("/v1/models/{name:path}", routes.card),
            *(Route(path, partial(routes.post, path), methods=["POST"]) for path in _APIS),
        ],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _error_response),
    )
    if access.origins:
        app = CORSMiddleware(
            app,
            access.origins,
            ["*"],
            ["*"],
            expose_headers=["Retry-After"],
            allow_private_network=True,
        )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            access.check_source((request := Request(scope)).headers)
        except ApiError as error:
            return await (await _error_response(request, error))(scope, receive, send)
        await app(scope, receive, send)

    return monitor.watching(guarded)


class _Routes:
    def __init__(
        self, models: Sequence[Served], jobs: Jobs, access: Access, monitor: Monitor
    ) -> None:
        self._models, self._jobs, self._access, self._monitor = models, jobs, access, monitor
        self._bodies, self._created = bodies.Bodies(), int(time.time())

    async def health(self, request: Request) -> Response:
        if self._jobs.is_stopping:
            raise shutting_down()
        if self._jobs.worker.is_stuck:
            message = f"the model has been in one step for over {limits.STUCK_SECONDS:g} s"
            raise ApiError(503, message, "stuck")
        return JSONResponse({"status": "ok", "in_flight": self._jobs.load})

    async def metrics(self, request: Request) -> Response:
        self._access.check_key(request.headers)
        return Response(generate_latest(self._monitor.registry), media_type=CONTENT_TYPE_LATEST)

    async def cards(self, request: Request) -> Response:
        self._access.check_key(request.headers)
        ends = {"first_id": self._models[0].name, "last_id": self._models[-1].name}
        cards = list(map(self._card, self._models))
        return JSONResponse({"object": "list", "data": cards, "has_more": False, **ends})

    async def card(self, request: Request) -> Response:
        self._access.check_key(request.headers)
        return JSONResponse(self._card(self._named(request.path_params["name"])[0]))

    async def post(self, path: str, request: Request) -> Response:
        self._access.check_key(request.headers)
        kind, body_kind, handle = _APIS[path]
        async with self._bodies.read(request) as data:
            job = request.scope["job"] = self._jobs.admit(request.receive)
            body = await job.prepare(lambda: body_kind.model_validate(bodies.parse(data)))
        named = self._named(body.model)
        if not (fitting := [model for model in named if isinstance(model, kind)]):
            others = [each for each in _APIS if isinstance(named[0], _APIS[each][0])]
            message = f"{named[0].name} does not answer {path}, only {', '.join(others)}"
            raise ApiError(400, message, param="model")
        job.model = fitting[0].name
        return await handle(fitting[0], body, job)

    def _named(self, name: str) -> list[Served]:
        """No name is any model's, and the last part of a name stands for it."""
        whole = [each for each in self._models if name in ("", each.name)]
        if found := whole or [each for each in self._models if name == PurePath(each.name).name]:
            return found
        ours = " and ".join(repr(each.name) for each in self._models)
        message = f"this server has only {ours}, and not {name!r}"
        raise ApiError(404, message, "model_not_found", "model")

    def _card(self, model: Served) -> Json:
        created = datetime.fromtimestamp(self._created, timezone.utc).isoformat()
        return {
            **{"id": model.name, "object": "model", "created": self._created},
            **{"owned_by": "bitlathe", "max_model_len": model.context},
            # The same for Anthropic's clients.
            **{"type": "model", "display_name": model.name, "created_at": created},
            "max_input_tokens": model.context,
        }


async def _error_response(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; its log says why")
    assert isinstance(error, ApiError)
    if error.status in (429, 503):
        headers["Retry-After"] = "1"
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if error.status == 408:
        headers["Connection"] = "close"
    is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
    body = error.for_anthropic() if is_anthropic else error.for_openai()
    return JSONResponse(body, error.status, headers)
