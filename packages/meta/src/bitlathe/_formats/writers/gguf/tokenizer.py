"""A tokenizer and its chat template as a file's keys."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from gguf import TokenType

from bitlathe._checkpoint.files import OpenFile
from bitlathe._families.family import Gguf
from bitlathe._formats.gguf.header import Strings
from bitlathe._formats.gguf.metadata import read_metadata
from bitlathe._formats.gguf.splitting import TAKES_WHOLE_WORDS, byte_level_splitter, split_patterns
from bitlathe._formats.gguf.tokenizer import SPECIAL

_KEY = "tokenizer.ggml."
_PRE_TOKENIZERS = (
    *("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"),
    *("falcon", "deepseek-llm", "deepseek-coder", "deepseek-v3", "bloom", "viking", "seed-coder"),
)
"""One of llama.cpp's names for each way to split text."""
_DESCRIPTION = re.compile(
    r"general\.(name|basename|finetune|size_label|author|organization|version|description|url"
    r"|license|tags|languages|base_model|dataset|source)\b"
)
_PROBE = (
    "It's HE'LL camelCase 1234567 3.14 ½ a/b\n/c  \t x=(y+`z`)!\r\n\n  cafe\u0301 नमस्ते "
    "中文\uff0c한글 🦙🦙 ...\n/ end  "
)
"""No two of those split it alike."""


def tokenizer_keys(tokenizer: Any, family: Gguf, size: int, ends: Sequence[int]) -> Any:
    """`tokenizer` is one of transformers', a processor, or the GGUF file whose own to copy.

    `size` is the number of embeddings, and `ends` has the tokens that end the model's answers.
    """
    if tokenizer is None:
        return {f"{_KEY}model": "none"}
    is_file = isinstance(tokenizer, Path)
    keys = _copied(tokenizer) if is_file else _described(tokenizer, family, ends)
    count = len(keys.get(f"{_KEY}tokens", range(size)))
    # A model may have a token for images past its last embedding.
    if any(kind == TokenType.NORMAL for kind in keys.get(f"{_KEY}token_type", [])[size:]):
        _refuse(f"has {count} tokens, and the model only {size}", "pass the model's own")
    fillers = {
        "tokens": [f"[PAD{index}]" for index in range(count, size)],
        "token_type": [int(TokenType.UNUSED)] * (size - count),
        "scores": [-1e9] * (size - count),
    }
    for name, filler in fillers.items():
        if _KEY + name in keys:
            keys[_KEY + name] = keys[_KEY + name][:size] + filler
    return {
        key: value
        for key, value in keys.items()
        if value not in (None, []) and not (key.endswith("_id") and value not in range(size))
    }


def _refuse(problem: str, fix: str = "leave out format, or choose another") -> NoReturn:
    raise ValueError(f"save: the tokenizer cannot be written as gguf: it {problem}; {fix}")


def _copied(path: Path) -> dict[str, Any]:
    """With what describes the model in words, such as its name and its licence."""
    return {
        key: list(value) if isinstance(value, Strings) else value
        for key, value in read_metadata(OpenFile(path))[0].values.items()
        if key.startswith("tokenizer.") or _DESCRIPTION.match(key)
    }


def _described(owner: Any, family: Gguf, ends: Sequence[int]) -> dict[str, Any]:
    tokenizer = owner if hasattr(owner, "backend_tokenizer") else getattr(owner, "tokenizer", owner)
    if not hasattr(tokenizer, "backend_tokenizer"):
        _refuse(f"is a {type(tokenizer).__name__}", "pass one that the tokenizers library runs")
    backend = tokenizer.backend_tokenizer
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE":
        _refuse(f"is of the kind {model['type']}, and only BPE is written")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    added = backend.get_added_tokens_decoder()
    texts = {index: text for text, index in backend.get_vocab().items()}
    tokens = [texts.get(index, f"[PAD{index}]") for index in range(max(texts) + 1)]

    def kind(index: int, text: str) -> TokenType:
        if index not in texts:
            return TokenType.UNUSED
        if model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", text):
            return TokenType.BYTE
        if model["byte_fallback"] and text == model["unk_token"]:
            return TokenType.UNKNOWN
        if index not in added:
            return TokenType.NORMAL
        is_shown = text in family.visible_tokens
        return (
            TokenType.CONTROL if added[index].special and not is_shown else TokenType.USER_DEFINED
        )

    types = [int(kind(index, text)) for index, text in enumerate(tokens)]
    if model["byte_fallback"]:
        keys = _sentencepiece(backend, tokens, types, merges, family)
    else:
        keys = _byte_level(backend, merges, model.get("ignore_merges", False))
    keys |= {"tokens": tokens, "token_type": types} | _special_tokens(tokenizer, ends)
    keys = {_KEY + key: value for key, value in keys.items()}
    # By such a name llama.cpp knows that they take the spaces after them. It then needs these.
    can_be_named = family.stripping_names and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= {*tokens}
    if can_be_named and any(token.rstrip for token in added.values()):
        keys["general.name"] = family.stripping_names[0].title()
    return keys | _templates(getattr(owner, "chat_template", None) or tokenizer.chat_template)


def _sentencepiece(
    backend: Any, tokens: list[str], types: list[int], merges: list[list[str]], family: Gguf
) -> dict[str, Any]:
    """llama.cpp joins the pair whose result scores highest, so a score is its merge's rank."""
    if types.count(TokenType.BYTE) < 255:  # some have a tab in place of one
        _refuse("falls back on bytes, and lacks tokens for some")
    adds_space = backend.encode("a", add_special_tokens=False).tokens[0].startswith("▁")
    if family.tokenizer_model and not adds_space:
        return {
            "model": family.tokenizer_model,
            "merges": list(map(" ".join, merges)),
            "add_space_prefix": False,
        }
    for index, kind in enumerate(types):
        if kind == TokenType.USER_DEFINED:  # llama.cpp looks for these before it marks the spaces
            tokens[index] = tokens[index].replace("▁", " ")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    scheme = getattr(backend.pre_tokenizer, "prepend_scheme", None)
    keys = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space}
    return keys | {"metaspace.prepend_scheme": scheme}


def _byte_level(backend: Any, merges: list[list[str]], takes_whole_words: bool) -> dict[str, Any]:
    """A file gives only a name for how text is split, so that is found by trying each."""
    sample = "A  \ufb01e\u0301 "
    normal = backend.normalizer.normalize_str(sample) if backend.normalizer else sample
    if normal not in (sample, "A  \ufb01\xe9 "):
        _refuse("normalizes text, and not just to NFC")

    def pieces(splitter: Any) -> list[str]:
        return [text for text, _ in splitter.pre_tokenize_str(_PROBE)] if splitter else []

    own = pieces(backend.pre_tokenizer)
    names = [n for n in _PRE_TOKENIZERS if pieces(byte_level_splitter(split_patterns(n))) == own]
    if not names:
        _refuse(f"splits text like none of {', '.join(_PRE_TOKENIZERS)}")
    name = max(names, key=lambda name: (name in TAKES_WHOLE_WORDS) == takes_whole_words)
    keys = {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges))}
    return keys if normal == sample else keys | {"normalizer.nfc": True}


def _special_tokens(tokenizer: Any, ends: Sequence[int]) -> dict[str, Any]:
    ids = {theirs: getattr(tokenizer, f"{ours}_token_id") for ours, theirs in SPECIAL.items()}
    stops = dict.fromkeys(end for end in (ids["eos"], *ends) if end is not None)
    ids |= dict(zip(("eos", "eot", "eom"), stops, strict=False))
    bare, framed = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    return {f"{name}_token_id": index for name, index in ids.items()} | {
        "add_bos_token": framed[: len(bare)] != bare,
        "add_eos_token": framed[len(framed) - len(bare) :] != bare,
    }


def _templates(templates: str | dict[str, str] | None) -> dict[str, Any]:
    key = "tokenizer.chat_template"
    if not isinstance(templates, dict):
        return {key: templates}
    others = {
        re.sub(r"\W", "_", name): text for name, text in templates.items() if name != "default"
    }
    named = {f"{key}.{name}": text for name, text in others.items()}
    return {key: templates.get("default"), f"{key}s": list(others), **named}
