"""Reading an answer's tokens as its text, its reasoning and its tool calls."""

from __future__ import annotations

import numpy as np

from bitlathe._chat.answers import Piece
from bitlathe._chat.detokenizing import Detokenizer, Vocabulary
from bitlathe._chat.marks import FLAG
from bitlathe._chat.planning import Plan
from bitlathe._engine.sampling import Floats
from bitlathe._engine.sequence import Constraint


class Reader:
    """Special tokens are hidden, but for the marks that the parser must see."""

    def __init__(self, plan: Plan, vocabulary: Vocabulary) -> None:
        self._marks, self._special = plan.marks, vocabulary.special
        # SentencePiece drops a text's first space. That suits an answer that follows a control
        # token, but after a line's end the space is the model's own, and a format counts on it.
        follows_space = vocabulary.bytes_of(plan.prompt[-1])[-1:].isspace()
        keeps_space = plan.continues_text or follows_space or plan.options.format is not None
        self._detokenizer = Detokenizer(vocabulary, plan.prompt if keeps_space else ())
        self.parser = plan.new_parser()

    def add(self, token: int) -> list[Piece]:
        if mark := self._marks.get(token):
            before, _, after = self._detokenizer.add(token).rpartition(mark)
            return self.parser.add(before + FLAG + mark + after)
        return [] if token in self._special else self.parser.add(self._detokenizer.add(token))

    def finish(self) -> list[Piece]:
        return self.parser.add(self._detokenizer.flush()) + self.parser.finish()


class ReasoningBudget:
    """A constraint that ends the thought once it has had its tokens. `inner` holds throughout."""

    def __init__(self, plan: Plan, vocabulary: Vocabulary, inner: Constraint | None) -> None:
        self._reader, self._inner = Reader(plan, vocabulary), inner
        self._left, self._closer = plan.reasoning_budget or 0, list(plan.end_of_thought)
        self._written = 0
        """Of the closer's tokens."""
        self._has_answered = False

    def _due(self) -> list[int]:
        is_due = self._left <= 0 and self._reader.parser.is_thinking
        return self._closer[self._written :] if is_due else []

    def mask(self, logits: Floats) -> Floats:
        logits = logits if self._inner is None else self._inner.mask(logits)
        due = self._due()
        if not due or logits[due[0]] == -np.inf:  # a grammar first wants its character finished
            return logits
        forced = np.full_like(logits, -np.inf)
        forced[due[0]] = 0
        return forced

    def accept(self, token: int) -> None:
        if self._inner is not None:
            self._inner.accept(token)
        if not self._has_answered:
            is_closing = self._due()[:1] == [token]
            self._written = (self._written + 1) % len(self._closer) if is_closing else 0
            self._left -= self._reader.parser.is_thinking
            self._has_answered = any(piece.text for piece in self._reader.add(token))

    def forced(self) -> list[int]:
        return self._due() or ([] if self._inner is None else self._inner.forced())
