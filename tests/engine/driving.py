"""Runs sequences on a scheduler, and keeps every logit that they saw."""

import functools
import random

import numpy as np
import torch
from decoder.twins import pair

from bitlathe._engine.sampling import Sampling
from bitlathe._engine.scheduler import Scheduler
from bitlathe._engine.sequence import Request, Sequence

GREEDY = Sampling(temperature=0)


@functools.cache
def twins(family, exact=False):
    """Shared between tests, which must not change them."""
    torch.manual_seed(0)
    return pair(family, exact)


def text(length, seed=0):
    return random.Random(seed).choices(range(2, 96), k=length)


class Recorder:
    """A grammar that allows anything. Its forced tokens are whatever draft a test wants."""

    def __init__(self, drafter=None):
        self.logits, self.tokens, self._drafter = [], [], drafter

    def mask(self, logits):
        self.logits.append(logits.copy())
        return logits

    def accept(self, token):
        self.tokens.append(token)

    def forced(self):
        return self._drafter(len(self.tokens)) if self._drafter else []


class Recorded(Sequence):
    def __init__(self, prompt, count=6, sampling=GREEDY, drafter=None, **options):
        self.heard = []
        request = Request(prompt, count, sampling, constraint=Recorder(drafter), **options)
        super().__init__(request, self.heard.append)

    @property
    def logits(self):
        return np.array(self.request.constraint.logits)

    @property
    def errors(self):
        return [it for it in self.heard if isinstance(it, Exception)]


def add(scheduler, *args, **options):
    scheduler.add(sequence := Recorded(*args, **options))
    return sequence


def drain(scheduler):
    """Returns the number of steps."""
    for steps in range(10_000):
        if not scheduler.is_busy:
            return steps
        scheduler.step()
    raise AssertionError("the scheduler makes no progress")


def ask(scheduler, *args, **options):
    sequence = add(scheduler, *args, **options)
    drain(scheduler)
    assert not sequence.errors
    return sequence


class Alone:
    """Answers each request by itself: with no batch, no draft and no kept prefix."""

    def __init__(self, model, **settings):
        self._scheduler, self._count = Scheduler(model, draft="none", **settings), 0

    def __call__(self, prompt, count=6, sampling=GREEDY, **options):
        self._count += 1
        return ask(self._scheduler, prompt, count, sampling, cache_salt=str(self._count), **options)

    def assert_same_bits(self, sequence):
        request = sequence.request
        options = {"top_logprobs": request.top_logprobs, "prompt_logprobs": request.prompt_logprobs}
        other = self(request.prompt, request.max_tokens, request.sampling, **options)
        count = len(sequence.tokens) if sequence.is_cancelled else len(other.tokens)
        assert sequence.heard == other.heard[:count]
        assert sequence.logits.tobytes() == other.logits[:count].tobytes()
        assert not count or sequence.prompt_logprobs == other.prompt_logprobs


@torch.no_grad()
def error_from_twin(sequence, twin):
    """The largest relative error of a token's logits."""
    prompt, ours = sequence.request.prompt, torch.from_numpy(sequence.logits)
    theirs = twin(torch.tensor([prompt + sequence.tokens[:-1]])).logits[0, len(prompt) - 1 :]
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
