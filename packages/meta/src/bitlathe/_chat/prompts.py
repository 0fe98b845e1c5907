"""Turning a text or a conversation into the tokens that a model is given."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

Message = dict[str, Any]

CHARACTERS_PER_TOKEN = 32
"""No real text has tokens this long on average, so a longer one is refused without tokenizing."""
_MOST_DEPTH = 200
_DEFAULT_CONTEXT = 32768
_BLOCK = 1 << 15


class PromptTooLong(ValueError):
    pass


class Prompter:
    """`context` is the most tokens of a prompt and its answer together, by default the model's."""

    def __init__(self, tokenizer: Any, config: Any, context: int | None = None) -> None:
        config = config.get_text_config()
        longest = getattr(config, "max_position_embeddings", None)
        if not (isinstance(longest, int) and longest > 0):
            longest = None
        if context and longest and context > longest:
            raise ValueError(f"--context must be at most this model's {longest}, got {context}")
        self.tokenizer = tokenizer
        tokenizer.model_max_length = sys.maxsize  # or it would add a warning to our refusal
        self.context: int = context or longest or _DEFAULT_CONTEXT
        self.most_characters = CHARACTERS_PER_TOKEN * self.context
        self.vocabulary: int = getattr(config, "vocab_size", None) or len(tokenizer)

    def text(self, text: str) -> list[int]:
        """A text with no template. It is the whole prompt, so it may spell control tokens."""
        self._check_length(text)
        return self.checked(self._encode(text))

    def chat(
        self, messages: Sequence[Message], tools: list[Any] | None = None, **variables: Any
    ) -> list[int]:
        """A conversation, up to the start of the next answer. What messages spell stays text."""
        from jinja2 import TemplateError

        self.check_has_template()
        calls = [message.get("tool_calls") for message in messages]
        values = [list(message.values()) for message in messages]
        self._check_length("".join(map(str, _leaves([tools, values]))))
        self._check_keys([tools, calls])
        try:
            tokens = self.tokenizer.apply_chat_template(
                [message | {"content": _encodable(message["content"])} for message in messages],
                tools=tools,
                add_generation_prompt=True,
                sanitize_control_tokens=True,
                **variables,
            )["input_ids"]
        except Exception as error:  # a template is a program, and may raise anything
            # Only a template's own `raise_exception` gives the base class.
            problem = "refuses these messages" if type(error) is TemplateError else "failed"
            raise ValueError(f"the model's chat template {problem}: {error}") from error
        return self.checked(tokens)

    def check_has_template(self) -> None:
        if not self.tokenizer.chat_template:
            raise ValueError(
                "this model has no chat template, so it can only continue a text; name an "
                "instruction-tuned model"
            )

    def checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise ValueError("the prompt has no tokens; give some text")
        if len(tokens) >= self.context:
            raise PromptTooLong(
                f"the prompt has {len(tokens)} tokens, and must have fewer than {self.context}; "
                "shorten it"
            )
        self.check_tokens("the prompt", tokens)
        return tokens

    def check_tokens(self, what: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                raise ValueError(
                    f"{what} has token {token}, and the model's are 0 to {self.vocabulary - 1}"
                )

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer(_encodable(text))["input_ids"])

    def _check_length(self, text: str) -> None:
        """Refuses what is far too long, since tokenizing megabytes whole takes seconds."""
        if len(text) > self.most_characters:
            raise PromptTooLong(
                f"the prompt has over {self.most_characters:,} characters, which is too many for "
                f"a context of {self.context} tokens; shorten it"
            )
        most = 2 * self.context  # a template may leave some out, such as earlier reasoning
        if len(text) > max(most, _BLOCK):
            blocks = (text[at : at + _BLOCK] for at in range(0, len(text), _BLOCK))
            if any(count > most for count in accumulate(map(len, map(self._encode, blocks)))):
                raise PromptTooLong(
                    f"the prompt has over {most} tokens, and must have fewer than {self.context}; "
                    "shorten it"
                )

    def _check_keys(self, value: Any) -> None:
        """transformers keeps control tokens out of JSON values, but not out of keys."""
        if keys := "\n".join(_keys(value)):
            for token in self.tokenizer.added_tokens_decoder.values():
                if token.special and token.content in keys:
                    raise ValueError(
                        f"a key in the tools or their calls spells the control token "
                        f"{token.content!r}; rename it"
                    )


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """The keys, strings and numbers of JSON."""
    if depth > _MOST_DEPTH:
        raise ValueError(f"the tools or their calls are nested over {_MOST_DEPTH} levels deep")
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item, depth + 1)
    elif value is not None:
        yield value


def _encodable(text: str) -> str:
    """Bytes of a command line that are not UTF-8 arrive as surrogates, which tokenizers refuse."""
    return text.encode(errors="replace").decode()
