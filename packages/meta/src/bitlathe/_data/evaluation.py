"""How far a language model's predictions are from those of its float original."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlathe._base.progress import track

_TOPICS = ("objects", "naming", "exceptions", "types", "attribute-access", "specialnames")


class Scores(NamedTuple):
    """Means over every token that has one before it."""

    tokens: int
    kl_divergence: float
    """KL(float || quantized), in nats."""
    top_token_agreement: float
    perplexity: float
    float_perplexity: float


def default_text() -> str:
    """The prose of Python's language reference, without its headings, lists and code."""
    from pydoc_data.topics import topics

    parts = (part for topic in _TOPICS for part in topics.get(topic, "").split("\n\n"))
    prose = (" ".join(part.split()) for part in parts if part[:1].isalpha() and part.endswith("."))
    return "\n\n".join(dict.fromkeys(prose))


@torch.no_grad()
def predict(model: Any, window: Tensor) -> Tensor:
    """[T - 1, vocabulary] log probabilities of the tokens after the first of a [1, T] window."""
    logits: Tensor = model(window[:, :-1].to(model.device), use_cache=False).logits[0]
    return logits.float().log_softmax(-1)


def compare(model: Any, windows: Sequence[Tensor], references: Iterable[Tensor]) -> Scores:
    """`references` has the float model's `predict` for each window."""
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for window, reference in zip(track("Comparing", windows), references, strict=True):
        found, following = predict(model, window), window[0, 1:, None].to(reference.device)
        odds = reference.exp()
        terms = (
            (reference - found).mul_(odds).masked_fill_(odds == 0, 0).sum(-1),
            found.argmax(-1) == reference.argmax(-1),
            found.gather(-1, following),
            reference.gather(-1, following),
        )
        sums += torch.stack([term.cpu().double().sum() for term in terms])
        count += len(following)
    means = sums / count
    divergence, agreement = means[:2].tolist()
    return Scores(count, divergence, agreement, *means[2:].neg().exp().tolist())
