"""A text's embedding, pooled from an encoder's outputs as sentence-transformers does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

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


def embed(model: Any, steps: Sequence[Step], texts: Sequence[list[int]]) -> list[Tensor]:
    """Runs the texts as one batch. `steps` lead from each one's states to its embedding."""
    rows = [torch.tensor(text) for text in texts]
    padding = getattr(model.config, "pad_token_id", None) or 0
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
    mask = torch.arange(tokens.shape[1]) < torch.tensor([[len(text)] for text in texts])
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    with torch.no_grad():
        inputs = {"input_ids": tokens, "attention_mask": mask.long()}
        output = encoder(**{name: value.to(model.device) for name, value in inputs.items()})
        return [
            functools.reduce(lambda value, step: step(value), steps, states[: len(text)])
            for text, states in zip(texts, output.last_hidden_state.float().cpu(), strict=True)
        ]
