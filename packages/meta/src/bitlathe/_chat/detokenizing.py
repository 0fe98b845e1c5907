"""Turning tokens into text as they come, at a cost that does not grow with the answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_UNFINISHED = "\ufffd"
_MOST_WAITING = 64
"""Tokens. Beyond that the model is writing bytes that are not UTF-8."""
# Byte-level vocabularies spell the bytes that are not printable as U+0100 and up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    """What generation needs of a tokenizer and of a model's configs."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *configs: object) -> None:
        self._tokenizer = tokenizer
        self.ends: set[int] = set()
        """The tokens that end an answer: any that the tokenizer or a config names."""
        for source in (tokenizer, *configs):
            named = getattr(source, "eos_token_id", None)
            self.ends.update([named] if isinstance(named, int) else named or ())
        added = tokenizer.added_tokens_decoder
        self.special = {*tokenizer.all_special_ids, *(t for t in added if added[t].special)}
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self.bytes_of = cache(self._bytes_of)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _bytes_of(self, token: int) -> bytes:
        """A token as it reads in the middle of a text. It may be a part of a character."""
        text = self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor))
        if _UNFINISHED not in text:
            return text.encode()
        spelling = str(self._tokenizer.convert_ids_to_tokens(token))
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        if _UNFINISHED in spelling:
            return text.encode()
        return spelling.translate(_BYTE_OF_LETTER).encode("latin-1", "replace")


class Detokenizer:
    """Decodes new tokens after the last few, because a token's text depends on what precedes it.

    `before` is the text that the tokens continue, if any.
    """

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int] = ()) -> None:
        self._decode, self._bytes_of = vocabulary.decode, vocabulary.bytes_of
        shown: list[int] = []
        # The fewest tokens that begin with a whole character.
        for count in range(1, min(len(before), 4) + 1):
            if _UNFINISHED not in self._decode(list(before[-count:])):
                shown = list(before[-count:])
                break
        self._restart(shown)

    def add(self, token: int) -> str:
        """The new text, which is empty while a character is unfinished."""
        self._waiting.append(token)
        text = self._text()
        if text.endswith(_UNFINISHED) and len(self._waiting) < _MOST_WAITING:
            return self._take(text.rstrip(_UNFINISHED))
        new = self._take(text)
        if new or len(self._waiting) >= _MOST_WAITING:
            self._restart(self._waiting)
        return new

    def flush(self) -> str:
        return self._take(self._text())

    def _restart(self, shown: list[int]) -> None:
        self._shown, self._before = shown, self._decode(shown)
        self._waiting: list[int] = []
        self._length = len(self._before)

    def _text(self) -> str:
        text = self._decode(self._shown + self._waiting)
        if _UNFINISHED not in text or text.startswith(self._before):
            return text
        # One bad byte makes SentencePiece spoil a whole run of byte tokens, shown ones among them.
        return self._before + b"".join(map(self._bytes_of, self._waiting)).decode(errors="replace")

    def _take(self, text: str) -> str:
        new = text[self._length :]
        self._length += len(new)
        return new
