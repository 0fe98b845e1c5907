"""Decides what each step drafts: whatever gives the most tokens for its time."""

from __future__ import annotations

import time
from collections.abc import Iterable

from torch import Tensor

from bitlathe._base.memory import is_shortage
from bitlathe._engine.job import Job
from bitlathe._engine.native import NativeRunner
from bitlathe._engine.runner import Span
from bitlathe._engine.speculation.acceptance import Acceptance
from bitlathe._engine.speculation.costs import Costs
from bitlathe._engine.speculation.drafters import Drafter
from bitlathe._engine.speculation.lookup import Lookup

MOST_DRAFTED = 15
_FORCED_CHANCE = 0.95
_SURE_CHANCE = 0.85
"""A guess this likely is not worth a draft model's time."""
_CONFIDENCES = 5
_MARGIN = 1.03
"""What a draft must promise, for the time that is spent outside the step."""

Guesses = list[tuple[int, float]]
"""Tokens, each with its chance if those before it are right."""


class _Record:
    """What is known of one sequence's guesses. No sequence learns from another's text."""

    def __init__(self, job: Job, vocabulary: int) -> None:
        prediction = [token for token in job.request.prediction if 0 <= token < vocabulary]
        self.lookup = Lookup(job.tokens, prediction)
        middles = [(index + 0.5) / _CONFIDENCES for index in range(_CONFIDENCES)]
        self.by_confidence = [
            [Acceptance(it ** (1, 0.5)[agrees]) for it in middles] for agrees in (0, 1)
        ]
        """Of a draft model's tokens: apart from the lookup's, and then agreeing with it."""
        self.overall = Acceptance(0.65)
        self.pending: list[tuple[int, Acceptance]] = []
        self.pending_from = 0

    def count(self, tokens: list[int]) -> None:
        for (guess, kind), token in zip(self.pending, tokens[self.pending_from :], strict=False):
            kind.count(guess == token)
            self.overall.count(guess == token)
            if guess != token:
                break
        self.pending, self.pending_from = [], len(tokens)


class Speculator:
    def __init__(self, runner: NativeRunner, drafter: Drafter | None) -> None:
        self._drafter, self._short_length = drafter, runner.short_length
        self._vocabulary = runner.vocabulary or 0
        self._costs = Costs("Experts" in runner.plan.program.kinds)
        self._drafter_cost = 0.12
        """Of one of its calls, over that of a step with as many rows."""
        self._records: dict[Job, _Record] = {}

    def draft(self, jobs: list[Job]) -> dict[Job, list[int]]:
        """The jobs each have one unread token."""
        guesses = {job: self._free_guesses(job) for job in jobs if self._room(job) > 0}
        if self._drafter and guesses:
            try:
                self._ask_model(self._drafter, guesses, len(jobs))
            except Exception as error:
                self._give_up(guesses, error)
        return self._best(guesses, len(jobs))[0] if any(guesses.values()) else {}

    def timed(self, batch: dict[Job, Span], seconds: float) -> None:
        rows = sum([len(span.tokens) for span in batch.values()])
        if rows == sum([span.logits for span in batch.values()]):
            self._costs.learn(rows, seconds)
        else:
            self._costs.pause()

    def observe(self, job: Job, hidden: Tensor) -> None:
        """Takes the hidden states of the tokens that a step has added to the job's state."""
        if self._drafter:
            try:
                self._drafter.observe(job, hidden)
            except Exception as error:
                self._give_up([job], error)

    def forget(self, job: Job) -> None:
        self._records.pop(job, None)
        if self._drafter:
            self._drafter.forget(job)

    def _give_up(self, jobs: Iterable[Job], error: Exception) -> None:
        """No answer needs a drafter, so none fails for its lack of memory."""
        if not is_shortage(error):
            raise error
        for job in jobs:
            self.forget(job)

    def _room(self, job: Job) -> int:
        """A step also gives a token of its own, and must stay among one set of frequencies."""
        sequence = job.sequence
        room = min(MOST_DRAFTED, sequence.max_tokens - len(sequence.tokens) - 1)
        return room if job.state.is_long else int(min(room, self._short_length - len(job.tokens)))

    def _free_guesses(self, job: Job) -> Guesses:
        if (record := self._records.get(job)) is None:
            record = self._records[job] = _Record(job, self._vocabulary)
        constraint, room = job.request.constraint, self._room(job)
        if constraint and (forced := constraint.forced()[:room]) and max(forced) < self._vocabulary:
            return [(token, _FORCED_CHANCE) for token in forced]
        return record.lookup.guess(job.tokens, room)

    def _best(
        self, guesses: dict[Job, Guesses], rows: int
    ) -> tuple[dict[Job, list[int]], int, float]:
        """The drafts with the most expected tokens for their cost, their rows, and those tokens."""
        ranked = []
        for job, own in guesses.items():
            chance = 1.0
            for token, step in own:
                chance *= step
                ranked.append((chance, job, token))
        ranked.sort(key=lambda guess: -guess[0])
        cost, tokens = self._costs.of, float(rows)
        count, expected, best = 0, tokens, _MARGIN * tokens / cost(rows)
        for added, guess in enumerate(ranked, 1):
            tokens += guess[0]
            if (rate := tokens / cost(rows + added)) > best:
                count, expected, best = added, tokens, rate
        drafts: dict[Job, list[int]] = {}
        for _, job, token in ranked[:count]:
            drafts.setdefault(job, []).append(token)
        return drafts, rows + count, expected

    def _ask_model(self, drafter: Drafter, guesses: dict[Job, Guesses], rows: int) -> None:
        """Replaces the doubtful guesses with the model's, a token at a time, while that pays."""
        free, records, cost = dict(guesses), self._records, self._costs.of
        for job in guesses:
            records[job].count(job.tokens)
        drafts: dict[Job, list[int]] = {
            job: [] for job, own in free.items() if not own or own[0][1] < _SURE_CHANCE
        }
        chances, spent = dict.fromkeys(drafts, 1.0), 0.0
        while drafts:
            _, planned, expected = self._best(guesses, rows)
            call = self._drafter_cost * cost(len(drafts))
            gain = sum([chances[job] * records[job].overall.chance for job in drafts])
            price = call + cost(planned + len(drafts)) - cost(planned)
            if gain * (cost(planned) + spent) < price * expected:
                self._drafter_cost *= 0.999  # or one slow call could end all drafting for good
                return
            started, is_later = time.perf_counter(), any(drafts.values())
            answers = drafter.guess(drafts)
            if is_later and self._costs.seconds:
                measured = (time.perf_counter() - started) / self._costs.seconds / cost(len(drafts))
                self._drafter_cost += (
                    min(measured, 2 * self._drafter_cost) - self._drafter_cost
                ) / 16
            spent += call
            for job, (token, confidence) in answers.items():
                record, draft, looked_up = records[job], drafts[job], free[job]
                draft.append(token)
                agrees = [it for it, _ in looked_up[: len(draft)]] == draft
                kind = record.by_confidence[agrees][int(min(confidence, 0.99) * _CONFIDENCES)]
                record.pending.append((token, kind))
                chances[job] *= kind.chance
                rest = looked_up[len(draft) :] if agrees else []
                guesses[job] = [*guesses[job][: len(draft) - 1], (token, kind.chance), *rest]
                if len(draft) == self._room(job) or (rest and rest[0][1] >= _SURE_CHANCE):
                    del drafts[job]
            drafts = {job: draft for job, draft in drafts.items() if job in answers}
