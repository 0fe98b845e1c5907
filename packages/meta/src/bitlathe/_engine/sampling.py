"""Choosing a token from logits, by the rules and in the order of transformers' `generate`.

It runs between every two steps of the model, so it uses numpy, which starts no threads, and sorts
only the tokens that can matter.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlathe_core.errors import BitlatheError

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

_COLDEST = 1e-6
"""A lower temperature is greedy: dividing by it could overflow."""
_HOTTEST = 1e30
_RANGES = {
    "temperature": (0, math.inf),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_FROM_THE_MODEL = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1
    top_k: int = 50
    """0 keeps every token."""
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if not (least <= value <= most and value != math.inf):
                legal = f"{least} or more" if most == math.inf else f"from {least} to {most}"
                raise ValueError(f"{name} must be {legal}, got {value}")

    @property
    def is_greedy(self) -> bool:
        """Whether it takes the token with the highest logit."""
        penalties = self.repetition_penalty - 1, self.presence_penalty, self.frequency_penalty
        return self.temperature < _COLDEST and not (self.logit_bias or any(penalties))

    @classmethod
    def for_model(cls, generation_config: Any, **asked: Any) -> Sampling:
        """What was asked, with the model's own settings for all that is missing or None."""
        own = {name: getattr(generation_config, name, None) for name in _FROM_THE_MODEL}
        own["top_k"] = own["top_k"] and max(own["top_k"], 0)  # -1 is vLLM's for every token
        settings = (item for given in (own, asked) for item in given.items())
        return cls(**{name: value for name, value in settings if value is not None})


class Sampler:
    """Samples the tokens of one answer."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(sampling.seed and sampling.seed % 2**64)
        self._seen = np.fromiter(set(prompt) if sampling.repetition_penalty != 1 else (), np.intp)
        self._counts: Counter[int] = Counter()
        self._biased, self._bias = _as_arrays(sampling.logit_bias)

    def sample(self, logits: Floats) -> int:
        sampling = self._sampling
        logits = self._penalized(logits)
        token = int(logits.argmax())
        if not math.isfinite(best := logits[token]):
            raise BitlatheError(f"the model's logits are {best}; its weights may be damaged")
        if sampling.temperature >= _COLDEST:
            token = self._draw(logits, best)
        if sampling.repetition_penalty != 1 and token not in self._seen:
            self._seen = np.append(self._seen, token)
        self._counts[token] += 1
        return token

    def _penalized(self, logits: Floats) -> Floats:
        sampling = self._sampling
        if sampling.logit_bias:
            logits = logits.copy()
            logits[self._biased] += self._bias
        if (penalty := sampling.repetition_penalty) != 1:
            logits, seen = logits.copy(), logits[self._seen]
            logits[self._seen] = np.where(seen < 0, seen * penalty, seen / penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            logits, (tokens, counts) = logits.copy(), _as_arrays(self._counts)
            logits[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return logits

    def _draw(self, logits: Floats, best: float) -> int:
        sampling = self._sampling
        tokens = largest(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
        with np.errstate(over="ignore"):  # a masked token may have the lowest float
            gaps = (logits if tokens is None else logits[tokens]) - best
            weights = np.exp(gaps / min(sampling.temperature, _HOTTEST))  # the best has 1
        least = sampling.min_p
        if sampling.top_p < 1:
            least = max(least, _least_in_nucleus(weights, sampling.top_p))
        if least:
            kept = np.flatnonzero(weights >= least)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        totals = weights.cumsum(dtype=np.float64)
        index = totals.searchsorted(self._random.random() * totals[-1], side="right")
        return int(index if tokens is None else tokens[index])


def largest(values: Floats, count: int) -> Indices:
    """The places of the `count` largest values, the largest first."""
    # That many values are at least as large as the count-th largest of the columns' maxima.
    columns = max(1024, count)
    if rows := len(values) // columns:
        maxima = values[: rows * columns].reshape(rows, columns).max(axis=0)
        places = np.flatnonzero(values >= np.partition(maxima, -count)[-count])
    else:
        places = np.arange(len(values))
    return places[np.argsort(-values[places], kind="stable")[:count]]


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    result: Floats = shifted - np.log(np.exp(shifted).sum())
    return result


def _least_in_nucleus(weights: Floats, share: float) -> float:
    """The lowest weight among the fewest tokens that hold this share of the total."""
    total = float(weights.sum())
    # All lighter tokens together hold less than what is left out.
    heavy = np.sort(weights[weights >= (1 - share) * total / len(weights) / 2])[::-1]
    last = heavy.cumsum(dtype=np.float64).searchsorted(share * total)
    return float(heavy[min(int(last), len(heavy) - 1)])


def _as_arrays(values: Mapping[int, float]) -> tuple[Indices, Floats]:
    return np.fromiter(values, np.intp), np.fromiter(values.values(), np.float32)
