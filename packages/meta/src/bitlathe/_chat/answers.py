"""One sequence's answer: tokens go in, and pieces of text come out until it stops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from typing import NamedTuple

from bitlathe._chat.detokenizing import Detokenizer, Vocabulary
from bitlathe._chat.stopping import StopStrings
from bitlathe._engine import sequence
from bitlathe._engine.sampling import Sampling
from bitlathe._engine.sequence import Finish, Sequence, Token


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop: Collection[str] = ()
    top_logprobs: int | None = None
    """How many of the likeliest tokens to list beside the chosen one; None for no logprobs."""
    continues_text: bool = False
    """Whether to keep the space between the prompt and the first word."""
    shown_special: Container[int] = ()
    """The special tokens whose text is wanted."""
    ignores_end: bool = False


class Logprob(NamedTuple):
    token: bytes
    value: float


class Piece(NamedTuple):
    """What one token adds."""

    text: str
    finish: Finish | None
    logprobs: list[Logprob] | None
    """The chosen token, then the likeliest ones."""


class Answer(Sequence):
    """`listener` gets each piece, or the error that ends the answer, on the engine's thread."""

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        listener: Callable[[Piece | Exception], None],
    ) -> None:
        ends = () if request.ignores_end else vocabulary.ends
        super().__init__(
            sequence.Request(
                request.prompt,
                request.max_tokens,
                request.sampling,
                ends,
                request.top_logprobs,
                cache_salt="",
            ),
            lambda it: listener(it if isinstance(it, Exception) else self.read(it)),
        )
        self.text = ""
        self._vocabulary, self._shown = vocabulary, request.shown_special
        self._detokenizer = Detokenizer(
            vocabulary, request.prompt if request.continues_text else ()
        )
        self._stops = StopStrings(list(request.stop))

    def read(self, token: Token) -> Piece:
        vocabulary, is_end = self._vocabulary, token.finish == "stop"
        is_hidden = is_end or (token.id in vocabulary.special and token.id not in self._shown)
        text = "" if is_hidden or token.id is None else self._detokenizer.add(token.id)
        text = self._stops.add(text + self._detokenizer.flush() if token.finish else text)
        if self._stops.found:
            self.finish = "stop"
        elif self.finish:
            text += self._stops.held
        self.text += text
        if is_end or token.logprobs is None:
            return Piece(text, self.finish, None)
        logprobs = [Logprob(vocabulary.bytes_of(each), value) for each, value in token.logprobs]
        return Piece(text, self.finish, logprobs)
