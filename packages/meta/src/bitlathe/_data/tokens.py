"""Turning documents into a model's inputs, without tokenizing more of a large file than is used."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from bitlathe._data.records import Document

_PASSAGE = 2000
"""Characters, which are some 500 tokens."""
_MOST_KEPT = 32 << 20
"""Characters. Half of them are still millions of tokens."""


def spread(documents: Iterable[Document]) -> list[Document]:
    """Passages from all over the documents, in a random order that is the same at each call.

    Of a very large file it keeps an even sample.
    """
    chance, kept, size = random.Random(0), [], 0
    share = 1.0
    for document in documents:
        for passage in _cut(document, _PASSAGE):
            if share == 1 or chance.random() < share:
                kept.append(passage)
                size += _size(passage)
            if size > _MOST_KEPT and len(kept) > 1:
                kept, share = chance.sample(kept, len(kept) // 2), share / 2
                size = sum(map(_size, kept))
    chance.shuffle(kept)
    return kept


def _size(document: Document) -> int:
    """Its characters, and about as many more as Python's objects take in bytes."""
    if isinstance(document, str):
        return len(document) + 64
    return sum(len(message["content"]) + 256 for message in document)


def windows(tokenizer: Any, documents: Iterable[Document], length: int, total: int) -> list[Tensor]:
    """The first `total` tokens as [1, length] inputs; the last may be shorter.

    Each begins with the start token, if the tokenizer puts one before a text.
    """
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    stream: list[int] = []
    for document in documents:
        text = _render(tokenizer, document)[: 32 * total]  # no text has tokens that long on average
        text = ("\n\n" if stream and isinstance(document, str) else "") + text
        stream += tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if len(stream) >= total:
            break
    step = length - len(start)
    parts = (stream[at : min(at + step, total)] for at in range(0, min(len(stream), total), step))
    return [torch.tensor([part if part[:1] == start else start + part]) for part in parts]


def _cut(document: Document, size: int) -> Iterator[Document]:
    if not isinstance(document, str):
        yield document
        return
    start = 0
    while len(document) - start > size:
        gaps = (document.rfind(gap, start + size // 2, start + size) for gap in ("\n", " "))
        end = next((gap + 1 for gap in gaps if gap > 0), start + size)
        yield document[start:end]
        start = end
    yield document[start:]


def _render(tokenizer: Any, document: Document) -> str:
    if isinstance(document, str):
        return document
    if tokenizer.chat_template:
        from jinja2 import TemplateError

        try:
            return str(tokenizer.apply_chat_template(document, tokenize=False))
        except TemplateError:
            pass  # the template refuses these roles or their order, but the words still serve
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template is broken: {error}") from error
    return "".join(f"{message['content']}\n\n" for message in document)
