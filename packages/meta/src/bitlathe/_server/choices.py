"""One answer's pieces as the entries of `choices`, for a stream or a whole response."""

from __future__ import annotations

import secrets
from typing import Any

from bitlathe._chat.answers import Logprob, Piece
from bitlathe._chat.tool_calls import ToolCallReader

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class TextChoice:
    """Of /v1/completions. `echo` is put before the answer, which starts at `offset`."""

    def __init__(self, index: int, echo: str, offset: int, has_logprobs: bool) -> None:
        self._index, self._echo, self._offset = index, echo, offset
        self._has_logprobs = has_logprobs

    def render(self, pieces: list[Piece], is_streamed: bool) -> Json:
        text, self._echo = self._echo + "".join(piece.text for piece in pieces), ""
        logprobs = None
        if self._has_logprobs:
            entries = [piece.logprobs for piece in pieces if piece.logprobs]
            logprobs = {
                "tokens": [_text(entry[0]) for entry in entries],
                "token_logprobs": [_value(entry[0]) for entry in entries],
                "top_logprobs": [{_key(each): _value(each) for each in entry} for entry in entries],
                "text_offset": [self._move_past(entry[0]) for entry in entries],
            }
        finish = pieces[-1].finish
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _move_past(self, logprob: Logprob) -> int:
        start = self._offset
        self._offset += sum(byte & 0xC0 != 0x80 for byte in logprob.token)  # UTF-8's first bytes
        return start


class ChatChoice:
    """Of /v1/chat/completions."""

    def __init__(
        self, index: int, reader: ToolCallReader | None, most_calls: int | None, has_logprobs: bool
    ) -> None:
        self._index, self._reader, self._most_calls = index, reader, most_calls
        self._has_logprobs = has_logprobs
        self._role = {"role": "assistant"}

    def render(self, pieces: list[Piece], is_streamed: bool) -> Json:
        text = "".join(piece.text for piece in pieces)
        finish: str | None = pieces[-1].finish
        calls: list[Json] = []
        if self._reader is not None:
            text = self._reader.add(text)
            if finish:
                rest, found = self._reader.finish()
                text += rest
                for index, call in enumerate(found[: self._most_calls]):
                    # Mistral's templates take only ids of nine letters and digits.
                    entry = {"id": secrets.token_hex(5)[:9], "type": "function"}
                    place = {"index": index} if is_streamed else {}
                    calls.append({**place, **entry, "function": call._asdict()})
        message: Json = {**self._role, "content": text}
        self._role = {}
        if calls:
            message |= {"content": text if text.strip() else None, "tool_calls": calls}
            finish = "tool_calls" if finish == "stop" else finish
        logprobs = None
        if self._has_logprobs:
            entries = [piece.logprobs for piece in pieces if piece.logprobs]
            content = [_entry(e[0]) | {"top_logprobs": list(map(_entry, e[1:]))} for e in entries]
            logprobs = {"content": content}
        return {
            "index": self._index,
            "delta" if is_streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": finish,
        }


def _entry(logprob: Logprob) -> Json:
    return {"token": _text(logprob), "logprob": _value(logprob), "bytes": list(logprob.token)}


def _text(logprob: Logprob) -> str:
    return logprob.token.decode(errors="replace")


def _key(logprob: Logprob) -> str:
    """Parts of characters must differ, to be the keys of one object."""
    return logprob.token.decode(errors="backslashreplace")


def _value(logprob: Logprob) -> float:
    return max(logprob.value, _LOWEST_LOGPROB)
