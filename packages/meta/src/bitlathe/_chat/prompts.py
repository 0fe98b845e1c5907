"""Turning text into a prompt's tokens, within the model's context."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from transformers.utils.chat_template_utils import encode_marked_chat

from bitlathe._chat.templates import encodable
from bitlathe._engine.context import context_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

CHARACTERS_PER_TOKEN = 32
"""No real text has tokens this long on average, so a longer one is refused without tokenizing."""
MOST_DEPTH = 200
MOST_VALUES = 200_000
"""Of JSON, in the messages, tools and schemas of one conversation."""
_DEFAULT_CONTEXT = 32768
_BLOCK = 1 << 15


class PromptTooLong(ValueError):
    pass


class Prompter:
    """`context` is the most tokens of a prompt and its answer together, by default the model's."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig,
        context: int | None = None,
    ) -> None:
        longest = context_of(config)
        if context and longest and context > longest:
            raise ValueError(f"context must be at most this model's {longest}, got {context}")
        self.tokenizer = copy.copy(tokenizer)
        self.tokenizer.model_max_length = sys.maxsize  # or it would add a warning to our refusal
        self.context: int = context or longest or _DEFAULT_CONTEXT
        self.most_characters = CHARACTERS_PER_TOKEN * self.context
        self.vocabulary: int = getattr(config.get_text_config(), "vocab_size", 0) or len(tokenizer)
        self.encode("a")  # the first call may change its settings, which threads must not race on

    def text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text with no template. It is the whole prompt, so it may spell control tokens."""
        self._check_length(text)
        return self.checked(self.encode(text, add_special_tokens))

    def rendered(self, text: str) -> list[int]:
        """What a `Template` wrote."""
        self._check_length(text)
        return self.checked(encode_marked_chat(self.tokenizer, encodable(text)))

    def checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise ValueError("the prompt has no tokens; give some text")
        if len(tokens) >= self.context:
            raise self._too_long(str(len(tokens)))
        self.check_tokens("the prompt", tokens)
        return tokens

    def check_tokens(self, what: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                raise ValueError(
                    f"{what} has token {token}, and the model's are 0 to {self.vocabulary - 1}"
                )

    def check_size(self, value: Any) -> None:
        """Refuses JSON that would be slow to walk, or whose text alone is far too long."""
        level, count, characters = [value], 0, 0
        for _ in range(MOST_DEPTH):
            characters += sum(len(each) for each in level if isinstance(each, str))
            level = [each for each in level if isinstance(each, dict | list | tuple)]
            if (count := count + sum(map(len, level))) > MOST_VALUES:
                raise ValueError(f"the messages and tools hold over {MOST_VALUES:,} JSON values")
            if not level:
                return self._check_characters(characters)
            level = [
                it for each in level for it in (each.values() if isinstance(each, dict) else each)
            ]
        raise ValueError(f"the tools or their calls are nested over {MOST_DEPTH} levels deep")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self.tokenizer.encode(encodable(text), add_special_tokens=add_special_tokens))

    def _check_length(self, text: str) -> None:
        """Refuses what is far too long, since tokenizing megabytes whole takes seconds."""
        self._check_characters(len(text))
        most = 2 * self.context  # cutting it into blocks adds a few tokens
        if len(text) > max(2 * most, _BLOCK):
            blocks = (text[at : at + _BLOCK] for at in range(0, len(text), _BLOCK))
            if any(count > most for count in accumulate(map(len, map(self.encode, blocks)))):
                raise self._too_long(f"over {most}")

    def _check_characters(self, count: int) -> None:
        if count > self.most_characters:
            raise PromptTooLong(
                f"the prompt has over {self.most_characters:,} characters, which is too many for "
                f"a context of {self.context} tokens; shorten it"
            )

    def _too_long(self, count: str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt has {count} tokens, and must have fewer than {self.context}; shorten it"
        )
