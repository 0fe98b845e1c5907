"""How a byte-level vocabulary splits text into words. A file gives only a name for that."""

from __future__ import annotations

from typing import Any

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT_2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)"
_WORDS = rf"(?i:{_ENDINGS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UNPUNCTUATED = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"
_CJK = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
_NOT_IN_DEEPSEEK = (
    r"\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c88}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}"
)
_PATTERNS = {
    "jina-es jina-de jina-v2-es jina-v2-de a.x-4.0 modern-bert": [_GPT_2],
    "gpt-2 phi-2 mpt olmo jais exaone4 granite-docling mellum gigachat trillion": [_GPT_2],
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": [r"\p{N}", _GPT_2],
    "bloom poro-chat gpt3-finnish": [_UNPUNCTUATED],
    "viking": [_UNPUNCTUATED, r"\p{N}"],
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": [
        r"\p{N}{1,3}",
        r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        + _SPACES,
    ],
    "seed-coder": [rf"{_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+{_SPACES}"],
    "minicpm5": [r"\p{N}{1,3}", rf"{_WORDS}|\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*{_SPACES}"],
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}"],
    "default": [r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}"],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?[\p{{LC}}&&[^{_NOT_IN_DEEPSEEK}]]+",
        r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
        r"\s+\z",
        _CJK,
        r"\p{N}+",
    ],
}
_SAME_AS = {
    "pixtral": "tekken",
    "inkling2": "gpt-4o",
    **dict.fromkeys(("glm4", "glm5", "chatglm-bpe"), "llama3"),
    **dict.fromkeys(("stablelm2", "hunyuan", "solar-open", "grok-2", "domyn-edge"), "qwen2"),
}

STARTS_WITH_BOS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2"}
STARTS_WITH_BOS |= {"tekken", "pixtral", "jina-v5-nano"}
"""Unless the file says otherwise."""
TAKES_WHOLE_WORDS = STARTS_WITH_BOS | {"glm4", "glm5", "minicpm5", "inkling2"}
"""A word that is in the vocabulary is one token, even if the merges do not lead to it."""


def split_patterns(name: str) -> list[str] | None:
    """Each cuts the pieces that the one before it left, at both ends of every match."""
    for names, patterns in _PATTERNS.items():
        if name in names.split():
            return patterns
    from bitlathe._base.transformers_internals import pre_tokenizer_patterns

    pattern = pre_tokenizer_patterns().get(_SAME_AS.get(name, name))
    return None if pattern is None else [pattern]


def byte_level_splitter(patterns: list[str] | None) -> Any:
    """A pre-tokenizer of the tokenizers library. With no patterns, it splits as GPT-2's does."""
    from tokenizers import Regex, pre_tokenizers

    steps: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns or ()]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=patterns is None))
    return pre_tokenizers.Sequence(steps)
