"""Errors in the shape that OpenAI's clients read."""

from __future__ import annotations

import logging
from typing import Any

from pydantic import ValidationError

from bitlathe._chat.prompts import PromptTooLong

_LONGEST_MESSAGE = 1000


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        # A message may quote the request.
        super().__init__(message[:_LONGEST_MESSAGE].encode(errors="replace").decode())
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def bad_request(error: ValueError) -> ApiError:
    if isinstance(error, ValidationError):
        # A field of several types gives an error for each. The deepest came nearest to fitting.
        problem = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        path = ".".join(str(part) for part in problem["loc"] if _is_field(part))
        message = problem["msg"].removeprefix("Value error, ")
        return ApiError(400, f"{path or 'the request'}: {message}", param=path or None)
    code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
    return ApiError(400, str(error), code)


def failure(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    logging.getLogger("uvicorn.error").error("a request failed", exc_info=error)
    return ApiError(500, f"the model failed: {error}")


def _is_field(part: int | str) -> bool:
    """pydantic also names the member of a union that it tried."""
    return isinstance(part, int) or (part.isidentifier() and part not in ("str", "int"))
