"""Answers from the models that only transformers' own `generate` knows how to step."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from bitlathe._engine.sampling import Sampler
from bitlathe._engine.sequence import Sequence

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
# Entries of a generation config that change the logits, and that `Sampling` does not have.
_OTHER_RULES = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "suppress_tokens",
)


def is_needed(model: Any) -> bool:
    """Whether the model needs more than a cache of keys and values, read in any chunks."""
    config = model.config.get_text_config(decoder=True)
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    rope = getattr(config, "rope_parameters", None) or {}
    parameters = inspect.signature(model.forward).parameters
    return bool(
        model.config.is_encoder_decoder
        or "logits_to_keep" not in parameters
        or not {"cache", "past_key_values"}.intersection(parameters)  # its name has changed
        or set(kinds or ()) - _ATTENTION
        or rope.get("rope_type") == "longrope"  # all its keys change when the text grows long
        or any(getattr(model.generation_config, rule, None) for rule in _OTHER_RULES)
    )


def generate(model: Any, answer: Sequence) -> None:
    """Runs the whole answer. transformers searches greedily, over the one token that we chose."""

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        if not answer.is_over:
            answer.listener(answer.choose(logits[0].numpy(force=True)))
        forced = torch.full_like(logits, -torch.inf)
        forced[0, answer.tokens[-1:] or 0] = 0
        return forced

    def is_over(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([answer.is_over], device=tokens.device)

    if model.config.is_encoder_decoder:  # its prompt is no part of what could be repeated
        answer.sampler = Sampler(answer.request.sampling, [])
    prompt = torch.tensor([answer.request.prompt], device=model.device)
    ends = {} if answer.request.ends else {"eos_token_id": None}
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=answer.request.max_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        pad_token_id=0,
        logits_processor=[choose],
        stopping_criteria=[is_over],
        **ends,
    )
    if not answer.is_over:
        raise ValueError("the model's generation config ended the answer early; remove its limits")
