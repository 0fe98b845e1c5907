"""Stepping a model for all the answers in flight, which join and leave between steps."""

from __future__ import annotations

from collections import deque
from typing import Any

from bitlathe._decoder.batching import advance
from bitlathe._engine import unbatched
from bitlathe._engine.prefixes import PrefixCaches
from bitlathe._engine.sequence import Sequence, Token

# The prompt tokens of one step. More are a little faster, but hold up those who are being answered.
_PROMPT_TOKENS_ALONE = 512
_PROMPT_TOKENS_BESIDE_ANSWERS = 128


class Scheduler:
    """Runs up to `parallel` answers at once. The others wait in `waiting`."""

    def __init__(self, model: Any, *, parallel: int = 1) -> None:
        self.model = model
        self.waiting: deque[Sequence] = deque()
        self._parallel = parallel
        self._caches: dict[Sequence, Any] = {}
        self._prefixes = PrefixCaches(model, parallel)
        self._is_unbatched = unbatched.is_needed(model)

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self._caches)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def step(self) -> None:
        """Gives each answer a token or reads more of its prompt. Errors go to its listener."""
        for answer in [answer for answer in self._caches if answer.is_over]:
            self._prefixes.keep(self._caches.pop(answer), answer.request.prompt, answer.tokens)
        self.waiting = deque(answer for answer in self.waiting if not answer.is_over)
        answers = list(self._caches)
        try:
            for answer in list(self.waiting):
                if len(answers) == self._parallel:
                    break
                answers.append(answer)
                if self._is_unbatched:
                    unbatched.generate(self.model, self.waiting.popleft())
                    return
                running = ((each.request.prompt, cache) for each, cache in self._caches.items())
                if (cache := self._prefixes.take(answer.request.prompt, running)) is None:
                    answers.pop()  # it waits for another's start, and keeps its place
                    continue
                self.waiting.remove(answer)
                self._caches[answer] = cache
                answer.cached_tokens = cache.get_seq_length()
            pieces = self._advance()
        except Exception as error:  # such as running out of memory, which may spoil any cache
            self._caches.clear()
            pieces = dict.fromkeys(answers, error)
        for answer, piece in pieces.items():
            if isinstance(piece, Exception):
                answer.fail(piece)
            else:
                answer.listener(piece)

    def _inputs(self) -> dict[Sequence, list[int]]:
        """Short prompts are read first, but the oldest is sure of a quarter of each step."""
        inputs = {answer: answer.tokens[-1:] for answer in self._caches if answer.tokens}
        budget = _PROMPT_TOKENS_BESIDE_ANSWERS if inputs else _PROMPT_TOKENS_ALONE
        unread = {
            answer: answer.request.prompt[cache.get_seq_length() :]
            for answer, cache in self._caches.items()
            if not answer.tokens
        }
        oldest = next(iter(unread), None)
        reserved = min(len(unread[oldest]), budget // 4) if oldest else 0
        budget -= reserved
        for answer in sorted(unread, key=lambda each: len(unread[each])):
            budget += reserved if answer is oldest else 0
            if budget:
                inputs[answer] = unread[answer][:budget]
                budget -= len(inputs[answer])
        return inputs

    def _advance(self) -> dict[Sequence, Token | Exception]:
        inputs = self._inputs()
        if not inputs:
            return {}
        logits = advance(self.model, [self._caches[each] for each in inputs], list(inputs.values()))
        pieces: dict[Sequence, Token | Exception] = {}
        for answer, row in zip(inputs, logits.float().numpy(force=True), strict=True):
            if answer.tokens or self._caches[answer].get_seq_length() == len(answer.request.prompt):
                try:
                    pieces[answer] = answer.choose(row)
                except Exception as error:  # it concerns this answer alone
                    pieces[answer] = error
        return pieces
