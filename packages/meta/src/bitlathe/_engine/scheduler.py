"""Steps a model for all the sequences in flight, which join and leave between steps.

A sequence's state counts its computed tokens, and a step gives it some of the rest. So a chunk of a
prompt, one new token and a draft are one case. Short of memory, the scheduler drops kept prefixes,
and then preempts the newest sequence, which is read again later.
"""

from __future__ import annotations

import bisect
import time
import traceback
from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING, Literal, NamedTuple

from bitlathe._base.memory import is_shortage, size_text
from bitlathe._engine.job import Job
from bitlathe._engine.models import Models
from bitlathe._engine.plan import CHUNK
from bitlathe._engine.prefixes import Prefixes, common_length
from bitlathe._engine.rules import Rules, has_rules
from bitlathe._engine.runner import Output, Span, State
from bitlathe._engine.sampling import Floats, Sampler
from bitlathe._engine.sequence import Sequence
from bitlathe._engine.speculation.speculator import MOST_DRAFTED
from bitlathe_core.decoder import PAGE

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PROMPT_TOKENS_BESIDE_ANSWERS = 128
"""Of one step. More are a little faster, but hold up those who are being answered."""
_MOST_SCORED = 64
"""Tokens of a prompt that give logits in one step, which are a megabyte each."""
_TEMPLATE_TOKENS = 8
"""A template may end a prompt with tokens that it omits from the next turn's."""
_WORTH_WAITING = 16
"""Tokens that another sequence is about to read."""


class Stats(NamedTuple):
    running: int
    waiting: int
    cache_bytes: int
    cache_used_bytes: int
    cache_tokens: int
    """How many the cache holds, in sequences as long as the context."""
    preemptions: int


class Scheduler:
    """Runs up to `parallel` sequences at once. One thread at a time may call it, `stats` aside.

    `draft` is a model to draft with, "none", or None for whatever needs no second model.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        context: int | None = None,
        parallel: int = 16,
        cache_size: int | None = None,
        cache_bits: int = 16,
        draft: PreTrainedModel | Literal["none"] | None = None,
    ) -> None:
        if parallel < 1:
            raise ValueError(f"parallel must be 1 or more, got {parallel}")
        self.models = Models(model, draft, context, cache_size, cache_bits)
        self._parallel, self._preemptions = parallel, 0
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        """The oldest first."""
        self._prefixes = Prefixes()
        self._adopt_models()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def stats(self) -> Stats:
        pool, counts = self.models.pool, (len(self._running), len(self._waiting))
        return Stats(*counts, self.models.budget, pool.used, self._cache_tokens, self._preemptions)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(Job(sequence))

    def refresh(self, *, quickly: bool = False) -> None:
        """Follows what has been done to the models. `quickly` overlooks writes to their weights."""
        if self.models.is_outdated() if quickly else self.models.has_changed():
            for job in reversed(self._running[:]):
                self._requeue(job)
            self._prefixes = Prefixes()
            self.models.load()
            self._adopt_models()

    def step(self) -> None:
        """Gives each sequence tokens or reads more of its prompt. Errors go to its listener."""
        self._retire()
        if self._waiting:
            self._admit()
        if batch := self._schedule():
            self._run(batch)
            self._retire()

    def _adopt_models(self) -> None:
        self._runner, self._speculator = self.models.runner, self.models.speculator
        budget, context, size = self.models.budget, self.models.context, self._runner.bytes_for
        self._capacity = bisect.bisect(range(1, context + 1), budget, key=self._bytes_alone)
        is_many = self._capacity == context and size(context)
        self._cache_tokens = budget * context // size(context) if is_many else self._capacity

    def _bytes_alone(self, tokens: int) -> int:
        """With the copy of a page that a sequence shares, and the log of its last draft."""
        return self._runner.bytes_for(tokens + PAGE, MOST_DRAFTED if self._speculator else 0)

    # Joining and leaving.

    def _admit(self) -> None:
        for job in list(self._waiting):
            if job.sequence.is_over:
                self._waiting.remove(job)
            elif len(self._running) < self._parallel:
                try:
                    outcome = self._start(job)
                except Exception as error:
                    self._waiting.remove(job)
                    job.sequence.fail(error.with_traceback(None))
                    continue
                if outcome == "no room":  # or shorter ones could keep it waiting for ever
                    return

    def _start(self, job: Job) -> Literal["running", "deferred", "no room"]:
        if not job.has_run:
            self._check(job)
        source, length = self._longest_prefix(job)
        if length is None:
            return "deferred"
        try:
            job.state = source.fork(length) if source else self._runner.new_state(len(job.prompt))
        except MemoryError:
            job.state = self._runner.new_state(len(job.prompt))
        job.state.is_long = len(job.tokens) > self._runner.short_length
        if self._running and not self._has_room_for([*self._running, job]):
            del job.state
            return "no room"
        if not job.has_run:
            job.has_run, job.sequence.cached_tokens = True, job.state.length
            job.snapshots = self._snapshots(job)
        self._waiting.remove(job)
        self._running.append(job)
        return "running"

    def _check(self, job: Job) -> None:
        """Refuses a sequence that can never run, and bounds the answer of any other."""
        sequence, request, length = job.sequence, job.request, len(job.prompt)
        needed, vocabulary = length + bool(request.max_tokens), self._runner.vocabulary
        if not length or needed > self.models.context:
            raise ValueError(
                f"the prompt has {length} tokens, and must have 1 to {self.models.context - 1}"
            )
        if job.prompt.min() < 0 or (vocabulary and job.prompt.max() >= vocabulary):
            raise ValueError("the prompt has a token that the model does not have")
        if needed > self._capacity:
            raise MemoryError(
                f"the prompt's {length:,} tokens need "
                f"{size_text(self._bytes_alone(needed))}, and the cache has "
                f"{size_text(self.models.budget)}; shorten it, or raise the cache's size"
            )
        sequence.max_tokens = min(request.max_tokens, self._capacity - length)
        start, config = request.prompt, self.models.model.generation_config
        if self.models.model.config.is_encoder_decoder:  # its answer does not continue its prompt
            sequence.sampler = Sampler(request.sampling, [])
            start = [config.decoder_start_token_id or config.bos_token_id or 0]
        if has_rules(config):
            sequence.rules = Rules(config, start, sequence.max_tokens)

    def _scope(self, job: Job, is_long: bool | None = None) -> Hashable:
        is_long = len(job.tokens) > self._runner.short_length if is_long is None else is_long
        return job.request.cache_scope, is_long

    def _longest_prefix(self, job: Job) -> tuple[State | None, int | None]:
        """The state to start from, and its length. That is None while one is worth waiting for."""
        if not self._runner.reads_chunks:
            return None, 0
        scope, by_token = self._scope(job), job.request.cache_salt is not None
        source, length = self._prefixes.find(scope, job.all_tokens(), job.reusable, by_token)
        for other in self._running:
            if self._scope(other, other.state.is_long) != scope:
                continue
            common = min(common_length(other.prompt, job.prompt), job.reusable)
            common -= 0 if by_token else common % PAGE
            if other.state.length < common >= length + _WORTH_WAITING:
                if len(other.prompt) + other.sequence.max_tokens > self._runner.forgets_after:
                    other.snapshots.add(common)
                return None, None
            if common > length and other.state.can_return_to(common):
                source, length = other.state, common
        return source, length

    def _snapshots(self, job: Job) -> set[int]:
        """Where to keep a state that will not be able to return there by itself.

        A later prompt most likely parts from this one near its end, or where this one parted from
        an earlier one. With gaps that double, it reads again at most as much as it does not share.
        """
        runner, length = self._runner, len(job.prompt)
        if not runner.reads_chunks or length + job.sequence.max_tokens <= runner.forgets_after:
            return set()
        last = (length - _TEMPLATE_TOKENS) // PAGE
        pages = {last + 1 - (1 << power) for power in range(length.bit_length())}
        pages.add(self._prefixes.shared_pages(self._scope(job), job.prompt[:-1]))
        return {page * PAGE for page in pages if page * PAGE > job.state.length}

    def _has_room_for(self, jobs: list[Job]) -> bool:
        """Whether all could read what they have and a page more, once no prefix is kept."""
        held, needed = set(), 0
        for job in jobs:
            own = list(job.state.leases())
            held.update(own)
            whole = self._runner.bytes_for(len(job.tokens) + PAGE)
            needed += max(0, whole - sum(lease.nbytes for lease in own))
        return needed + sum(lease.nbytes for lease in held) <= self.models.budget

    def _retire(self) -> None:
        for job in [job for job in self._running if job.sequence.is_over]:
            self._keep(job)
            self._stop(job)

    def _keep(self, job: Job) -> None:
        if self._runner.reads_chunks:
            scope = self._scope(job, job.state.is_long)
            self._prefixes.make_room(
                lambda: self._prefixes.keep(scope, job.tokens, job.state, len(job.prompt))
            )

    def _stop(self, job: Job) -> None:
        self._running.remove(job)
        if self._speculator:
            self._speculator.forget(job)
        del job.state

    def _requeue(self, job: Job) -> None:
        self._stop(job)
        self._waiting.appendleft(job)

    # One step.

    def _schedule(self) -> dict[Job, Span]:
        counts = self._token_counts()
        is_answering = all(count == 1 == job.unread for job, count in counts.items())
        drafts = self._speculator.draft(list(counts)) if self._speculator and is_answering else {}
        batch: dict[Job, Span] = {}
        for job, count in counts.items():
            if job not in self._running:  # it was preempted for an older one
                continue
            draft = drafts.get(job, [])
            if not (
                draft
                and self._prefixes.make_room(job.state.reserve, count + len(draft), len(draft))
            ):
                draft = []
                if not self._reserve(job, count):
                    continue
            start, end = job.state.length, job.state.length + count
            logits = len(draft) + max(0, end - job.reusable)
            outputs = count + len(draft) if self.models.needs_hidden else 0
            batch[job] = Span(job.state, job.tokens[start:end] + draft, logits, len(draft), outputs)
        return batch

    def _token_counts(self) -> dict[Job, int]:
        """Short prompts are read first, but the oldest is sure of a quarter of each step."""
        suspects = [job for job in self._running if job.is_suspect]
        counts = {job: job.unread for job in suspects[:1] or self._running}
        reading = [job for job, count in counts.items() if count > 1]
        if not reading or not self._runner.reads_chunks:
            return counts
        budget = CHUNK if len(reading) == len(counts) else _PROMPT_TOKENS_BESIDE_ANSWERS
        reserved = min(counts[reading[0]], budget // 4)
        budget -= reserved
        for job in sorted(reading, key=counts.__getitem__):
            budget += reserved if job is reading[0] else 0
            start = job.state.length
            ends = [len(job.tokens), start + budget, *(at for at in job.snapshots if at > start)]
            counts[job] = min(*ends, job.reusable + _MOST_SCORED) - start
            budget -= counts[job]
        return {job: count for job, count in counts.items() if count}

    def _reserve(self, job: Job, count: int) -> bool:
        while not self._prefixes.make_room(job.state.reserve, count):
            if len(self._running) == 1:
                try:
                    job.state.reserve(count)
                    return True
                except MemoryError as error:
                    self._fail(job, error)
                    return False
            newest = self._running[-1]
            self._requeue(newest)
            self._preemptions += 1
            if newest is job:
                return False
        return True

    def _fail(self, job: Job, error: Exception) -> None:
        self._stop(job)
        traceback.clear_frames(error.__traceback__)  # they hold its state
        job.sequence.fail(error)

    def _run(self, batch: dict[Job, Span]) -> None:
        started = time.perf_counter()
        try:
            try:
                if self._runner.is_remote and all(job.sequence.is_greedy for job in batch):
                    output = self._runner.run(list(batch.values()), greedy=True)
                else:
                    output = self._runner.run(list(batch.values()))
            except Exception as error:
                self._isolate(batch, error)
                return
            if self._speculator:
                self._speculator.timed(batch, time.perf_counter() - started)
            self._distribute(batch, output)
        except BaseException:  # an interrupt, or a listener's error: the states may be half done
            for job in reversed(batch):
                if job in self._running:
                    self._requeue(job)
            raise

    def _isolate(self, batch: dict[Job, Span], error: Exception) -> None:
        """After a step has failed, each sequence is read again alone, to find the one at fault."""
        first, *others = batch
        if is_short := is_shortage(error):
            self._prefixes = Prefixes()
        if not others and (first.is_suspect or not is_short):
            self._fail(first, error)
            return
        for job in reversed(batch):
            self._requeue(job)
            job.is_suspect = True

    def _distribute(self, batch: dict[Job, Span], output: Output) -> None:
        row = hidden_row = 0
        for job, span in batch.items():
            job.is_suspect &= job.unread > 0
            start = job.state.length - len(span.tokens)
            self._choose(job, span, output.logits[row : row + span.logits])
            row, hidden_row = row + span.logits, hidden_row + span.outputs
            if job not in self._running:
                continue
            if job.state.length >= len(job.tokens):  # a draft was rejected, or the answer ended
                job.state.truncate(
                    max(len(job.tokens) - 1, start + len(span.tokens) - span.drafted)
                )
            if span.outputs and self._speculator and output.hidden is not None:
                hidden = output.hidden[hidden_row - span.outputs :]
                self._speculator.observe(job, hidden[: job.state.length - start])
            if job.state.length in job.snapshots:
                self._keep(job)
            if not job.state.is_long and len(job.tokens) > self._runner.short_length:
                self._requeue(job)

    def _choose(self, job: Job, span: Span, logits: Floats) -> None:
        """Each token is sampled just as it would be alone. A draft only says how far to go on."""
        sequence, position = job.sequence, job.state.length - span.logits
        draft = span.tokens[len(span.tokens) - span.drafted :]
        sequence.drafted_tokens += len(draft)
        for index, row in enumerate(logits, position + 1):
            try:
                if index < len(job.tokens):
                    if job.unscored is not None:
                        sequence.score(row)
                    continue
                token = sequence.choose(row)
            except Exception as error:  # it concerns this sequence alone
                self._fail(job, error)
                return
            if token.id is not None:
                job.tokens.append(token.id)
            is_accepted = bool(draft) and draft.pop(0) == token.id
            sequence.accepted_tokens += is_accepted
            sequence.listener(token)
            if sequence.is_over or not is_accepted:
                return
