"""Errors, in the shapes that OpenAI's and Anthropic's clients read."""

from __future__ import annotations

import logging

from pydantic import ValidationError

from bitlathe._chat.answers import Json
from bitlathe._chat.grammars import GrammarFailed
from bitlathe._chat.prompts import PromptTooLong

_LONGEST_MESSAGE = 1000
_TOO_LONG = "context_length_exceeded"
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        # A message may quote the request.
        super().__init__(message[:_LONGEST_MESSAGE].encode(errors="replace").decode())
        self.status, self.code, self.param = status, code, param

    def for_openai(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        # Agents shorten their conversation when they read these words.
        message = f"prompt is too long: {self}" if self.code == _TOO_LONG else str(self)
        return {"type": "error", "error": {"type": kind, "message": message}}


def bad_request(error: ValueError) -> ApiError:
    if isinstance(error, ValidationError):
        # A field of several types gives an error for each. The deepest came nearest to fitting.
        problem = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        path = ".".join(str(part) for part in problem["loc"] if _is_field(part))
        message = problem["msg"].removeprefix("Value error, ")
        return ApiError(400, f"{path or 'the request'}: {message}", param=path or None)
    return ApiError(400, str(error), _TOO_LONG if isinstance(error, PromptTooLong) else None)


def failure(error: Exception) -> ApiError:
    """For what ended a request on the model's thread."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, GrammarFailed):
        return bad_request(error)
    if isinstance(error, MemoryError):
        return ApiError(400, str(error) or "the request needs too much memory", _TOO_LONG)
    logging.getLogger("uvicorn.error").error("a request failed", exc_info=error)
    return ApiError(500, f"the model failed: {error}")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", "shutting_down")


def queue_full() -> ApiError:
    return ApiError(429, "the server's queue is full; try again soon", "queue_full")


def _is_field(part: int | str) -> bool:
    """pydantic also names the member of a union that it tried."""
    return isinstance(part, int) or (part.isidentifier() and part not in ("str", "int", "bool"))
