"""A text's embedding, and a pair's score, as sentence-transformers computes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Step = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, dtype=states.dtype)
    return weights @ states / weights.sum()


POOLINGS: dict[str, Step] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[-1],
}
"""From one text's [tokens, width] states to a vector."""


def embed(
    model: PreTrainedModel, steps: Sequence[Step], texts: Sequence[list[int]]
) -> list[Tensor]:
    """Runs the texts as one batch. `steps` lead from each one's states to its embedding."""
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    with torch.no_grad():
        output = encoder(**_batch(model, [{"input_ids": text} for text in texts]))
        return [
            functools.reduce(lambda value, step: step(value), steps, states[: len(text)])
            for text, states in zip(texts, output.last_hidden_state.float().cpu(), strict=True)
        ]


def score(model: PreTrainedModel, pairs: Sequence[Mapping[str, list[int]]]) -> Tensor:
    """A cross-encoder's logit for each pair, which is as its tokenizer gave it."""
    with torch.no_grad():
        logits: Tensor = model(**_batch(model, pairs)).logits
    return logits[:, 0].float().cpu()


def _batch(model: PreTrainedModel, rows: Sequence[Mapping[str, list[int]]]) -> dict[str, Tensor]:
    rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
    padding = {"input_ids": getattr(model.config, "pad_token_id", None) or 0}
    return {
        name: torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row[name]) for row in rows], True, padding.get(name, 0)
        ).to(model.device)
        for name in rows[0]
    }
