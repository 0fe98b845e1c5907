"""The entries of a generation config that change the logits, and that `Sampling` does not have."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from bitlathe._engine.sampling import Floats

if TYPE_CHECKING:
    from transformers import GenerationConfig


class Rules:
    """transformers' own processors, in its order. `start` is what precedes the answer."""

    def __init__(self, config: GenerationConfig, start: list[int], max_tokens: int) -> None:
        import transformers as tf

        length, ends = len(start), config.eos_token_id
        has_bos = length == 1 and config.forced_bos_token_id is not None
        makers: dict[str, Any] = {
            "sequence_bias": tf.SequenceBiasLogitsProcessor,
            "no_repeat_ngram_size": tf.NoRepeatNGramLogitsProcessor,
            "bad_words_ids": lambda it: tf.NoBadWordsLogitsProcessor(it, ends),
            "min_length": lambda it: tf.MinLengthLogitsProcessor(it, ends),
            "min_new_tokens": lambda it: tf.MinLengthLogitsProcessor(length + it, ends),
            "forced_bos_token_id": tf.ForcedBOSTokenLogitsProcessor,
            "forced_eos_token_id": lambda it: tf.ForcedEOSTokenLogitsProcessor(
                length + max_tokens, it
            ),
            "exponential_decay_length_penalty": lambda it: tf.ExponentialDecayLengthPenalty(
                it, ends, length
            ),
            "suppress_tokens": tf.SuppressTokensLogitsProcessor,
            "begin_suppress_tokens": lambda it: tf.SuppressTokensAtBeginLogitsProcessor(
                it, length + has_bos
            ),
        }
        self._start = torch.tensor([start], dtype=torch.int64)
        self._processors = [
            makers[name](getattr(config, name)) for name in _NAMES if _applies(config, name)
        ]

    def apply(self, answer: list[int], logits: Floats) -> Floats:
        ids = torch.cat([self._start, self._start.new_tensor([answer])], 1)
        scores = torch.from_numpy(logits)[None]
        for processor in self._processors:
            scores = processor(ids, scores)
        return scores[0].numpy()


_NAMES = (
    *("sequence_bias", "no_repeat_ngram_size", "bad_words_ids", "min_length", "min_new_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("suppress_tokens", "begin_suppress_tokens"),
)


def has_rules(config: GenerationConfig | None) -> bool:
    return any(_applies(config, name) for name in _NAMES)


def _applies(config: Any, name: str) -> bool:
    value = getattr(config, name, None)
    if name.startswith(("min_", "exponential_")) and getattr(config, "eos_token_id", None) is None:
        return False
    return value is not None if name.endswith("token_id") else bool(value)
