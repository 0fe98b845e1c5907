"""Holding an answer to a schema, a regular expression or a grammar, through llguidance."""

from __future__ import annotations

import copy
import json
import re
import threading
from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from bitlathe._chat import sandbox
from bitlathe._chat.lark import Lark, quoted
from bitlathe._engine.sampling import Floats

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from transformers import PreTrainedTokenizerBase

MOST_CHARACTERS = 1 << 20
"""Of a whole grammar, with its schemas."""
_SECONDS = 1
_KEPT = 16
_LISTING = re.compile(r"(?s)^at \d+\(\d+\): failed to compile JSON schema: |\n *\d+ \| .*")
"""llguidance's errors quote the grammar, which the user did not write."""
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIASES = np.where(_BITS, 0, -np.inf).astype(np.float32)
"""For each byte of a mask, what to add to its eight logits."""


class Format(NamedTuple):
    """What the text of an answer must be."""

    kind: Literal["json_schema", "regex", "grammar", "choice"]
    value: Any

    def rule(self, lark: Lark) -> str:
        try:
            _check_length(json.dumps(self.value))
        except RecursionError:
            raise _unusable("it is nested too deeply") from None
        match self:
            case ("json_schema", dict(schema)):
                return lark.json(schema)
            case ("regex", str(pattern)):
                from llguidance import regex_to_lark

                return lark.terminal(f"/{regex_to_lark(pattern, 'dw')}/") if pattern else '""'
            case ("grammar", str(text)):
                return lark.include(_confined("to_lark", text))
            case ("choice", [str(), *_] as texts) if all(isinstance(it, str) for it in texts):
                return lark.terminal(" | ".join(map(quoted, texts)))
        legal = {"json_schema": "an object", "choice": "a list of strings"}
        raise ValueError(f"{self.kind} must be {legal.get(self.kind, 'a string')}")

    @classmethod
    def of_schema(cls, schema: Any) -> Format:
        """From an object, its JSON, or a pydantic class."""
        if isinstance(schema, str):
            try:
                schema = json.loads(schema)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"the schema is not JSON: {error}") from None
        elif hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        return cls("json_schema", {} if schema is True else schema)


@lru_cache(_KEPT)
def check(grammar: str) -> None:
    """Only a grammar that has passed this may reach llguidance in our own process."""
    _confined("check_grammar", grammar)


def _confined(task: str, grammar: str) -> Any:
    _check_length(grammar)
    try:
        return sandbox.run(task, _SECONDS, grammar=grammar)
    except ValueError as error:
        raise _unusable(str(error)) from None


def _check_length(grammar: str) -> None:
    if len(grammar) > MOST_CHARACTERS:
        raise _unusable(f"it has over {MOST_CHARACTERS:,} characters")


def _unusable(cause: str) -> ValueError:
    return ValueError(
        f"the schema or grammar cannot be enforced: {_LISTING.sub('', cause).strip()}"
    )


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the latest. Any thread may use it."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        size: int,
        ends: Collection[int],
        marks: Collection[str],
    ) -> None:
        self._tokenizer, self._size, self._ends, self._marks = tokenizer, size, ends, marks
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self.compile = lru_cache(_KEPT)(self._compile)

    def _compile(self, grammar: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        with self._lock:  # it takes up to a second, so it waits for the first grammar
            vocabulary = self._vocabulary = self._vocabulary or self._read_vocabulary()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        if not any(matcher.compute_bitmask()) or matcher.is_error():
            raise _unusable(matcher.get_error() or "no text fits it")
        return matcher

    def _read_vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        backend = copy.copy(getattr(self._tokenizer, "backend_tokenizer", None))
        size = max(self._size, len(self._tokenizer))
        ends = sorted(token for token in self._ends if 0 <= token < size)
        if backend is None or not ends:
            raise _unusable("the model needs a tokenizer.json and an end token for that")
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens(list(self._marks))  # so that no text can be written with them
        own = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=ends, slices=[])
        return LLTokenizer(TokenizerWrapper(_Spelling(own)), n_vocab=size, eos_token=ends)


class _Spelling:
    """A tokenizer that spells any text exactly, and never with a control token.

    Where a grammar leaves no choice of text, llguidance allows only the tokenizer's tokens for it.
    The model's own would end the answer at a key "<|im_end|>", or normalize a letter.
    """

    def __init__(self, own: LLTokenizer) -> None:
        self._own, every = own, range(own.vocab_size)
        self._control = set(filter(own.is_special_token, every))
        self.special_token_ids = sorted(self._control)
        self.tokens = [own.decode_bytes([token]) for token in every]
        self.bos_token_id, self.eos_token_id = None, own.eos_token

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._own.tokenize_bytes(text)
        if self._control.isdisjoint(tokens) and self._own.decode_bytes(tokens) == text:
            return tokens
        return self._own.greedy_tokenize(text.decode())


class GrammarConstraint:
    """One answer's place in a compiled grammar."""

    def __init__(self, compiled: LLMatcher) -> None:
        self._matcher = compiled.deep_copy()

    def mask(self, logits: Floats) -> Floats:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        masked: Floats = _BIASES.take(mask, axis=0).reshape(-1)[: len(logits)]
        masked += logits
        return masked

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarFailed(*_unusable(self._matcher.get_error()).args)


class GrammarFailed(ValueError):
    """A grammar proved too costly, or led nowhere, in the middle of an answer."""
