"""Models that guess the next token: a small one with the same tokens, or one made for the job."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bitlathe._backends.registry import log
from bitlathe._engine.job import Job
from bitlathe._engine.native import ModelPlan, NativeRunner, open_model
from bitlathe._engine.plan import CHUNK, Plan, Plans
from bitlathe._engine.pool import Pool
from bitlathe._engine.prefixes import Prefixes
from bitlathe._engine.runner import Span
from bitlathe._engine.sampling import Floats
from bitlathe._engine.state import PagedState
from bitlathe._families.guard import Declined, Guard
from bitlathe._families.transformer import Description
from bitlathe_core import decoder as ops

_LEAST_SHORTLIST = 8192
_SHORTLIST_SAMPLE, _SHORTLIST_MISSES = 256, 4

Drafts = dict[Job, list[int]]
Answers = dict[Job, tuple[int, float]]


class Drafter(ABC):
    needs_hidden = True

    def __init__(self, plan: Plan, step: Description, target: NativeRunner, guard: Guard) -> None:
        self.pool, self.guard = Pool(plan.device), guard
        self.runner = NativeRunner(plan, step, self.pool)
        head = plan.program.head
        assert head
        self._vocabulary = min(head.weight.shape[0], target.vocabulary or 0)

    def bytes_for(self, tokens: int) -> int:
        return self.runner.bytes_for(tokens)

    @abstractmethod
    def guess(self, drafts: Drafts) -> Answers:
        """The token after each job's tokens and draft, with its probability. A job may get none.

        Within a step, it is first given empty drafts, and then each with its last guess added.
        """

    def observe(self, job: Job, hidden: Tensor) -> None:  # noqa: B027
        """Takes the target's hidden states of the last tokens in the job's state."""

    @abstractmethod
    def forget(self, job: Job) -> None: ...

    def _shortlist(self, jobs: Drafts | dict[Job, Span]) -> int:
        """How much of the head to read. Vocabularies list their common tokens first."""
        size = _LEAST_SHORTLIST
        for job in jobs:
            recent = sorted(job.tokens[-_SHORTLIST_SAMPLE:])
            size = max(size, recent[-1 - _SHORTLIST_MISSES * len(recent) // _SHORTLIST_SAMPLE] + 1)
        return min(size, self._vocabulary)


def _likeliest(logits: Floats) -> tuple[int, float]:
    token = int(logits.argmax())
    if not np.isfinite(best := logits[token]):
        return token, 0.0
    return token, 1 / float(np.exp(logits[logits > best - 8] - best).sum())


class SmallModel(Drafter):
    needs_hidden = False

    def __init__(self, plan: Plan, step: Description, target: NativeRunner, guard: Guard) -> None:
        super().__init__(plan, step, target, guard)
        self._prefixes = Prefixes()
        self._states: dict[Job, PagedState] = {}
        self._drafted: dict[Job, tuple[int, list[int], PagedState | None]] = {}
        """Where each last draft began, its tokens, and for recurrent layers a fork from there."""

    def guess(self, drafts: Drafts) -> Answers:
        spans, last = {}, (self.runner.vocabulary or 1) - 1
        for job, draft in drafts.items():
            state = self._states[job] if draft else self._rewind(job)
            unread = draft[-1:] or job.tokens[state.length :]
            tokens = [min(token, last) for token in unread[:CHUNK]]
            if self._prefixes.make_room(state.reserve, len(tokens)):
                spans[job] = Span(state, tokens, logits=int(len(unread) <= CHUNK))
        if not spans:
            return {}
        logits = iter(self.runner.run(list(spans.values()), None, self._shortlist(spans)).logits)
        answers = {job: _likeliest(next(logits)) for job, span in spans.items() if span.logits}
        for job in answers:
            if drafts[job]:
                self._drafted[job][1].append(drafts[job][-1])
                continue
            state = self._states[job]
            fork = state.fork(state.length) if state.shape.recurrent_bytes else None
            self._drafted[job] = state.length, [], fork
        return answers

    def forget(self, job: Job) -> None:
        if job in self._states:
            state = self._rewind(job)
            self._prefixes.keep(job.request.cache_scope, job.tokens, state, len(job.prompt))
            del self._states[job]

    def _rewind(self, job: Job) -> PagedState:
        """The job's state, without the drafted tokens that proved wrong."""
        if job not in self._states:
            scope, by_token = job.request.cache_scope, job.request.cache_salt is not None
            kept, length = self._prefixes.find(scope, job.all_tokens(), job.reusable, by_token)
            is_kept = isinstance(kept, PagedState)
            self._states[job] = kept.fork(length) if is_kept else self.runner.new_state()  # type: ignore[union-attr, assignment]
        state = self._states[job]
        length, draft, fork = self._drafted.pop(job, (state.length, [], None))
        for drafted, token in zip(draft, job.tokens[length:-1], strict=False):
            if drafted != token:
                break
            length += 1
        length = min(length, len(job.tokens) - 1)
        if state.can_return_to(length):
            state.truncate(length)
        else:
            is_usable = fork and fork.length <= length
            self._states[job] = fork if fork and is_usable else self.runner.new_state()
        return self._states[job]


class OwnLayer(Drafter):
    """Reads each token beside the target's state that predicted it, into a cache of its own.

    That cache starts where the target's reading did, so a reused prefix only costs it some context.
    """

    def __init__(self, plan: Plan, step: Description, target: NativeRunner, guard: Guard) -> None:
        super().__init__(plan, step, target, guard)
        self._states: dict[Job, PagedState] = {}
        self._settled: dict[Job, int] = {}
        self._unread: dict[Job, tuple[list[int], list[Tensor]]] = {}
        self._outputs: dict[Job, Tensor] = {}

    def observe(self, job: Job, hidden: Tensor) -> None:
        end = job.state.length + 1
        tokens, states = self._unread.setdefault(job, ([], []))
        tokens += job.tokens[end - len(hidden) : end]
        states.append(hidden)
        if len(tokens) >= CHUNK // 2 and end < len(job.tokens):  # within a long prompt
            self.guess({job: []})
        elif len(tokens) > 2 * CHUNK:  # it has not been asked for a long time
            self.forget(job)

    def guess(self, drafts: Drafts) -> Answers:
        spans, inputs = {}, []
        for job, draft in drafts.items():
            state = self._states.setdefault(job, self.runner.new_state())
            if draft:
                tokens, hidden = draft[-1:], [self._outputs[job]]
            else:
                tokens, hidden = self._unread.pop(job, ([], []))
                state.truncate(self._settled.get(job, 0))
                self._settled[job] = state.length + len(tokens)
            try:
                state.reserve(len(tokens))
            except MemoryError:
                self.forget(job)
                continue
            if tokens:
                spans[job] = Span(state, tokens, logits=1)
                inputs += hidden
        if not spans:
            return {}
        output = self.runner.run(list(spans.values()), torch.cat(inputs), self._shortlist(spans))
        assert output.hidden is not None
        self._outputs.update(zip(spans, output.hidden.split(1), strict=True))
        return dict(zip(spans, map(_likeliest, output.logits), strict=True))

    def forget(self, job: Job) -> None:
        for held in (self._states, self._settled, self._unread, self._outputs):
            held.pop(job, None)


class Assistant(Drafter):
    """Reads the target's own cache, always from the position of the last token."""

    def __init__(self, plan: Plan, step: Description, target: NativeRunner, guard: Guard) -> None:
        super().__init__(plan, step, target, guard)
        self._first: dict[Job, Tensor] = {}
        self._outputs: dict[Job, Tensor] = {}

    def bytes_for(self, tokens: int) -> int:
        return 0

    def observe(self, job: Job, hidden: Tensor) -> None:
        self._first[job] = hidden[-1:].clone()

    def guess(self, drafts: Drafts) -> Answers:
        drafts = {job: draft for job, draft in drafts.items() if job in self._first}
        if not drafts:
            return {}
        step, inputs = ops.Step([], [], ids := [], self._shortlist(drafts)), []
        for job, draft in drafts.items():
            assert isinstance(job.state, PagedState)
            sequence = job.state.sequence(1, 1, 1, self.runner.rotations[0])
            step.sequences.append(sequence._replace(past=job.state.length - 1))
            step.positions.append(job.state.length)
            ids.append((draft or job.tokens)[-1])
            inputs.append(self._outputs[job] if draft else self._first[job])
        hidden, logits = self.runner.plan.run(torch.cat(inputs), step)
        assert logits is not None
        self._outputs.update(zip(drafts, hidden.split(1), strict=True))
        return dict(zip(drafts, map(_likeliest, logits.cpu().numpy()), strict=True))

    def forget(self, job: Job) -> None:
        self._first.pop(job, None)
        self._outputs.pop(job, None)


def drafter_for(model: nn.Module, target: NativeRunner, draft: nn.Module | None) -> Drafter | None:
    """For the given model, or else the target's own drafter if it has one."""
    try:
        return Plans(partial(_drafter, target, draft)).get(model)
    except Declined as reason:
        if draft is not None:
            raise ValueError(f"{type(draft).__name__} cannot be the draft: {reason}") from None
        log(f"the model's own drafter is not used: {reason}")
        return None


def _drafter(
    target: NativeRunner, draft: nn.Module | None, guard: Guard, model: nn.Module
) -> Drafter | None:
    root, step = open_model(guard, model)
    step.builder.exact = target.shape.dtype == torch.float32
    if draft is None:
        own = step.drafter(root)
        return own and OwnLayer(Plan(step.builder, own.program), own, target, guard)
    if assistant := step.assistant(guard.outsider(draft), target.description):
        return Assistant(Plan(step.builder, assistant.program), assistant, target, guard)
    plan = ModelPlan(guard, draft)
    if plan.device != target.plan.device:
        raise Declined(f"it is on {plan.device}, and the model on {target.plan.device}")
    return SmallModel(plan, plan.description, target, guard)
