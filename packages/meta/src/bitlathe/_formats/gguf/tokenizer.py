"""The tokenizer and chat template in a file's metadata.

transformers' own conversion splits some digits wrongly and adds tokens that a model may lack,
so only its patterns and its search for merges are used.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from gguf import TokenType

from bitlathe._checkpoint.files import OpenFile
from bitlathe._conversion.settings import Settings
from bitlathe._families.registry import FAMILIES
from bitlathe._formats.gguf.ends import NAMED_ENDS, ends_by_text
from bitlathe._formats.gguf.header import Strings
from bitlathe._formats.gguf.metadata import read_metadata
from bitlathe._formats.gguf.splitting import (
    STARTS_WITH_BOS,
    TAKES_WHOLE_WORDS,
    byte_level_splitter,
    split_patterns,
)
from bitlathe_core.errors import CheckpointError

_KEY = "tokenizer.ggml."
SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
SPECIAL |= {"sep": "seperator", "mask": "mask"}
"""transformers' names for tokens, with llama.cpp's, in its spelling."""
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_OWN_KINDS = {it.gguf.tokenizer_model for it in FAMILIES if it.gguf and it.gguf.tokenizer_model}
"""SentencePiece's spaces and bytes, with a list of merges in place of scores, and always a BOS."""
_WHOLE = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


def _token_id(metadata: Settings, name: str, count: int) -> int | None:
    """llama.cpp passes over an id that is out of range, and converters have written -1."""
    default = _SENTENCEPIECE_IDS.get(name) if metadata.get(f"{_KEY}model") == "llama" else None
    values = metadata.get(f"{_KEY}{name}_token_id"), default
    return next((value for value in values if type(value) is int and 0 <= value < count), None)


def _named_ends(metadata: Settings, count: int) -> dict[str, int | None]:
    return {name: _token_id(metadata, name, count) for name in NAMED_ENDS}


def special_ids(metadata: Settings, count: int) -> dict[str, Any]:
    """The ids that a model's config holds."""
    named = _named_ends(metadata, count)
    ends = list(named.values())
    if isinstance(listed := metadata.get(f"{_KEY}eos_token_ids"), list):  # ollama's
        ends += [index for index in listed if type(index) is int and 0 <= index < count]
    if isinstance(tokens := metadata.get(f"{_KEY}tokens"), Strings):
        ends += [index for index in ends_by_text(tokens, named).values() if index < count]
    return {
        "bos_token_id": _token_id(metadata, "bos", count),
        "eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None,
        "pad_token_id": _token_id(metadata, "padding", count),
    }


def read_tokenizer(path: Path) -> Any:
    return build_tokenizer(read_metadata(OpenFile(path))[0])


def build_tokenizer(metadata: Settings) -> Any:
    try:
        return _build(metadata)
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise CheckpointError(f"the tokenizer in {metadata.file} is damaged: {error}") from error


def _array(metadata: Settings, name: str, default: list[Any] | None = None) -> list[Any]:
    value = metadata.get(_KEY + name, default=default)
    if not isinstance(value, Strings | list):
        metadata.refuse(_KEY + name, value, "an array")
    if default is not None and len(list(value)) < len(default):
        metadata.refuse(_KEY + name, value, f"an entry for each of its {len(default)} tokens")
    return list(value)


def _build(metadata: Settings) -> Any:
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    kind = metadata.word(f"{_KEY}model", among=("gpt2", "llama", *sorted(_OWN_KINDS)))
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(_array(metadata, "tokens"))]
    kinds = _array(metadata, "token_type", [TokenType.NORMAL] * len(tokens))
    types = dict(zip(tokens, kinds, strict=False))
    ends = ends_by_text(tokens, _named_ends(metadata, len(tokens)))
    types |= dict.fromkeys(ends, TokenType.CONTROL)
    ids = {ours: _token_id(metadata, theirs, len(tokens)) for ours, theirs in SPECIAL.items()}
    named = {f"{name}_token": tokens[index] for name, index in ids.items() if index is not None}
    # Some files pad with "!", or begin with ",". Naming those would cut them out of all text.
    named = {key: token for key, token in named.items() if len(token) > 1 or types[token] in _WHOLE}
    types |= dict.fromkeys(named.values(), TokenType.CONTROL)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    pre = str(metadata.get(f"{_KEY}pre") or "default")
    # It is filled in afterwards, since transformers copies it through JSON, for up to two seconds.
    empty = Tokenizer(models.BPE())
    tokenizer: Any = PreTrainedTokenizerFast(
        tokenizer_object=empty, clean_up_tokenization_spaces=False
    )
    backend = tokenizer.backend_tokenizer
    if kind == "gpt2":
        _make_byte_level(backend, metadata, vocabulary, pre)
    else:
        is_own = kind in _OWN_KINDS
        merges = _merges(metadata) if is_own else _by_score(metadata, vocabulary, types)
        prepends = _prepend_scheme(metadata, is_own)
        _make_sentencepiece(backend, vocabulary, merges, named.get("unk_token"), prepends)
    backend.add_tokens(_whole_tokens(metadata, types))
    adds_bos = metadata.get(
        f"{_KEY}add_bos_token", default=kind == "llama" or pre in STARTS_WITH_BOS
    )
    for key, token in named.items():
        setattr(tokenizer, key, token)
    tokenizer.add_bos_token = bool(adds_bos or kind in _OWN_KINDS) and "bos_token" in named
    tokenizer.add_eos_token = bool(metadata.get(f"{_KEY}add_eos_token")) and "eos_token" in named
    templates = _templates(metadata)
    for name, template in templates.items():
        tokenizer.chat_template = template
        if tokenizer.add_bos_token and _template_omits_bos(tokenizer):
            # Jinja drops the line end after a comment.
            templates[name] = "{{ bos_token }}{# add_bos_token #}\n" + template
    tokenizer.chat_template = (
        templates if templates.keys() - {"default"} else templates.get("default")
    )
    return tokenizer


def _templates(metadata: Settings) -> dict[str, str]:
    """By name, such as "tool_use". A name becomes that of a file when the tokenizer is saved."""
    found = (re.fullmatch(r"tokenizer\.chat_template(?:\.(\w+))?", key) for key in metadata.values)
    named = {match[1] or "default": metadata.get(match[0]) for match in found if match}
    return {name: text for name, text in named.items() if isinstance(text, str)}


def _template_omits_bos(tokenizer: Any) -> bool:
    """llama.cpp adds BOS to such a template's text, and transformers would not."""
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    except Exception:  # it may want other messages; a broken one is reported when it is used
        return "bos_token" not in tokenizer.chat_template
    return not text.startswith(tokenizer.bos_token or "")


def _whole_tokens(metadata: Settings, types: dict[str, int]) -> list[Any]:
    """Those that are found in a text before it is split. Some take the spaces after them."""
    from tokenizers import AddedToken

    name = str(metadata.get("general.name")).lower()
    strips = any(it in name for each in FAMILIES if each.gguf for it in each.gguf.stripping_names)
    return [
        AddedToken(
            token,
            normalized=False,
            special=kind != TokenType.USER_DEFINED,
            rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in types.items()
        if kind in _WHOLE
    ]


def _merges(metadata: Settings) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in _array(metadata, "merges")]


def _by_score(metadata: Settings, vocabulary: dict[str, int], types: dict[str, int]) -> Any:
    """Merges in the order of the scores, or else of the tokens, which SentencePiece sorts so."""
    from bitlathe._base.transformers_internals import generate_merges

    scores = _array(metadata, "scores", [-index for index in range(max(vocabulary.values()) + 1)])
    ranked = {t: scores[index] for t, index in vocabulary.items() if types[t] == TokenType.NORMAL}
    return generate_merges(vocabulary, ranked)


def _prepend_scheme(metadata: Settings, is_own: bool) -> str:
    """Where a space is added: at the start of a text ("first"), or after each control token too."""
    if metadata.get(f"{_KEY}metaspace.prepend_scheme") == "first":
        return "first"
    adds_space = not is_own and metadata.get(f"{_KEY}add_space_prefix", default=True)
    return "always" if adds_space else "never"


def _make_sentencepiece(
    backend: Any,
    vocabulary: dict[str, int],
    merges: list[Any],
    unknown: str | None,
    prepends: str,
) -> None:
    from tokenizers import decoders, models, normalizers, pre_tokenizers

    backend.model = models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True)
    spaces: list[Any] = [normalizers.Replace(" ", "▁")]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prepends == "always":
        spaces.append(normalizers.Prepend("▁"))
    elif prepends == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if prepends != "never":
        steps.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(spaces), decoders.Sequence(steps)


def _make_byte_level(
    backend: Any, metadata: Settings, vocabulary: dict[str, int], pre: str
) -> None:
    from tokenizers import decoders, models, normalizers

    backend.model = models.BPE(
        vocabulary, _merges(metadata), ignore_merges=pre in TAKES_WHOLE_WORDS
    )
    patterns = split_patterns(pre)
    if patterns is None:
        raise CheckpointError(
            f"{metadata.file} splits text by the rule {pre!r}, which bitlathe does not know; name "
            "the original model, or use bitlathe.load with that model's tokenizer"
        )
    backend.pre_tokenizer, backend.decoder = byte_level_splitter(patterns), decoders.ByteLevel()
    if metadata.get(f"{_KEY}normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
