"""One answer in flight. The scheduler's thread only queues its tokens, and another reads them."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from bitlathe._chat.answers import Answer, Piece
from bitlathe._chat.detokenizing import Vocabulary
from bitlathe._chat.planning import Plan
from bitlathe._chat.reading import Reader
from bitlathe._chat.stopping import StopStrings
from bitlathe._engine.sequence import Finish, Logprobs, Request, Sequence, Token


class Generation:
    """`notify` is told of each token or error, on the scheduler's thread."""

    def __init__(
        self,
        plan: Plan,
        request: Request,
        vocabulary: Vocabulary,
        notify: Callable[[Token | Exception], object] | None = None,
    ) -> None:
        self.plan, self.answer = plan, Answer(prompt_tokens=len(plan.prompt))
        self.logprobs: list[Logprobs] = []
        """Of the tokens that have been read, until the reader takes them."""
        self.reasoning_tokens = 0
        unread: deque[Token | Exception] = deque()

        def listen(token: Token | Exception) -> None:  # not a method, so that no cycle holds it
            unread.append(token)
            if notify:
                notify(token)

        self._unread, self.sequence = unread, Sequence(request, listen)
        self._reader, self._stops = Reader(plan, vocabulary), StopStrings(plan.options.stop)

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def has_end_token(self) -> bool:
        return self.answer.finish == "stop" and self.stop_string is None

    @property
    def has_news(self) -> bool:
        return bool(self._unread) and not self.answer.finish

    def cancel(self) -> None:
        if not self.sequence.finish:
            self.sequence.is_cancelled = True

    def read(self, most: int = sys.maxsize) -> list[Piece]:
        """What the next tokens that have come add to `answer`. It raises what ended the answer."""
        pieces: list[Piece] = []
        for _ in range(most):
            if not self.has_news:
                break
            if isinstance(token := self._unread.popleft(), Exception):
                raise token
            pieces += self._kept(self._parsed(token), token.finish)
        return pieces

    def _parsed(self, token: Token) -> list[Piece]:
        reader, pieces = self._reader, []
        self.answer.cached_tokens = self.sequence.cached_tokens
        if token.id is not None:
            self.answer.tokens.append(token.id)
            was_thinking = reader.parser.is_thinking
            pieces = [] if token.finish == "stop" else reader.add(token.id)
            self.reasoning_tokens += was_thinking or reader.parser.is_thinking
        if token.logprobs is not None:
            self.logprobs.append(token.logprobs)
        return pieces + reader.finish() if token.finish else pieces

    def _kept(self, pieces: Iterable[Piece], finish: Finish | None) -> Iterator[Piece]:
        """Stop strings count in the text, and not in reasoning or in a call."""
        answer, stops = self.answer, self._stops
        for piece in pieces:
            if piece.reasoning:
                answer.reasoning += piece.reasoning
                yield piece
            elif piece.tool_call and len(answer.tool_calls) != self.plan.most_calls:
                yield from self._held_text()
                answer.tool_calls.append(piece.tool_call)
                yield piece
            elif piece.text:
                yield from self._text(stops.add(piece.text))
                if stops.found:
                    answer.finish = "stop"
                    return self.cancel()
        if finish:
            yield from self._held_text()
            answer.finish = finish

    def _held_text(self) -> Iterator[Piece]:
        text, self._stops.held = self._stops.held, ""
        return self._text(text)

    def _text(self, text: str) -> Iterator[Piece]:
        if text:
            self.answer.text += text
            yield Piece(text)
