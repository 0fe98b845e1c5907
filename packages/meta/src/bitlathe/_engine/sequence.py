"""One request and the tokens that it has generated."""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from bitlathe._engine.rules import Rules
from bitlathe._engine.sampling import Floats, Sampler, Sampling, largest, log_softmax

Finish = Literal["stop", "length"]
Logprobs = list[tuple[int, float]]
"""Tokens with their log-probabilities: the chosen one, and then the likeliest ones."""


class Constraint(Protocol):
    """A grammar's state. It sees only the tokens that were chosen, never a rejected draft."""

    def mask(self, logits: Floats) -> Floats:
        """The logits with minus infinity for each token that may not come next."""

    def accept(self, token: int) -> None: ...

    def forced(self) -> list[int]:
        """The tokens that are sure, or nearly sure, to come next. They are only a draft."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    """0 only reads the prompt."""
    sampling: Sampling
    ends: Container[int] = ()
    """The tokens that end the answer."""
    top_logprobs: int | None = None
    """How many of the likeliest tokens to list beside the chosen one; None for no logprobs."""
    prompt_logprobs: int | None = None
    """The same for the prompt's own tokens."""
    constraint: Constraint | None = None
    prediction: list[int] = field(default_factory=list)
    """Tokens that the answer is expected to repeat, to draft from."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if this is equal. With None, they share only whole pages
    or a whole earlier turn, so that `cached_tokens` cannot spell out another's prompt."""
    cache_name: str = ""
    """This must be equal too. Others may guess it, so it allows no finer sharing."""

    @property
    def cache_scope(self) -> Hashable:
        return self.cache_name, self.cache_salt


class Token(NamedTuple):
    id: int | None
    """None if the request asked for no tokens."""
    logprobs: Logprobs | None
    finish: Finish | None


class Sequence:
    """`listener` gets each token, or the error that ends it, on the scheduler's thread."""

    def __init__(self, request: Request, listener: Callable[[Token | Exception], None]) -> None:
        self.request, self.listener = request, listener
        self.tokens: list[int] = []
        self.prompt_logprobs: list[Logprobs] = []
        """Of the prompt's tokens after the first. It is whole before the listener is called."""
        self.finish: Finish | None = None
        """The listener may set this, as for a stop string. No further token is then generated."""
        self.is_cancelled = False
        """Any thread may set this. The scheduler then drops the sequence before its next step."""
        self.cached_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.started = self.first_token_time = self.last_token_time = time.perf_counter()
        self.sampler = Sampler(request.sampling, request.prompt)
        self.rules: Rules | None = None
        self.max_tokens = request.max_tokens
        """The scheduler lowers it to what the context and the cache can hold."""

    @property
    def is_over(self) -> bool:
        return self.is_cancelled or self.finish is not None

    @property
    def is_greedy(self) -> bool:
        """Whether all that it needs of a token's logits is which is the highest."""
        request = self.request
        readers = self.rules, request.constraint, request.top_logprobs, request.prompt_logprobs
        return request.sampling.is_greedy and all(it is None for it in readers)

    def score(self, logits: Floats) -> None:
        """Takes the logits that predict the first prompt token that has no logprobs yet."""
        token = self.request.prompt[len(self.prompt_logprobs) + 1]
        self.prompt_logprobs.append(_logprobs(logits, token, self.request.prompt_logprobs or 0))

    def choose(self, logits: Floats) -> Token:
        """Samples the next token, and appends it. If it `is_greedy`, it may be given the token."""
        request, constraint = self.request, self.request.constraint
        self.last_token_time = time.perf_counter()
        if not self.tokens:
            self.first_token_time = self.last_token_time
        if not request.max_tokens:
            self.finish = "length"
            return Token(None, None, self.finish)
        if logits.ndim:
            scores = logits if self.rules is None else self.rules.apply(self.tokens, logits)
            token = self.sampler.sample(scores if constraint is None else constraint.mask(scores))
        else:
            token = int(logits)
        self.tokens.append(token)
        if token in request.ends:
            self.finish = "stop"
        elif len(self.tokens) >= self.max_tokens:
            self.finish = "length"
        elif constraint is not None:
            constraint.accept(token)
        count = request.top_logprobs
        return Token(token, None if count is None else _logprobs(logits, token, count), self.finish)

    def fail(self, error: Exception) -> None:
        if not self.is_cancelled:
            self.is_cancelled = True
            self.listener(error)


def _logprobs(logits: Floats, token: int, count: int) -> Logprobs:
    values = log_softmax(logits)
    tokens = [token, *(largest(values, count).tolist() if count else ())]
    return [(each, float(values[each])) for each in tokens]
