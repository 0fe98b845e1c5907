"""Kinds of vocabulary in a GGUF file. Expected tokens are those that `llama-tokenize` prints."""

import json

import gguf
import pytest
from formats.helpers import FIXTURES, rewrite_gguf
from tokenizers import pre_tokenizers

from bitlathe import CheckpointError
from bitlathe._chat.detokenizing import Vocabulary
from bitlathe._chat.syntaxes import dialect_of
from bitlathe._formats.gguf.tokenizer import read_tokenizer

SOURCE = FIXTURES / "gguf-llama" / "model.gguf"
RECORDED = json.loads((SOURCE.parent / "tokens.json").read_text())
TEXT = "It's 4 ½ 12345=é!\n a中 "


def opened(folder, name="model", **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = rewrite_gguf(SOURCE, folder / "model.gguf", metadata | {"general.name": name})
    return read_tokenizer(path)


def joining_everything(text):
    """Its merges make one token of any part of the text, so tokens end only where it was split."""
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((spelt, _),) = letters.pre_tokenize_str(text)
    parts = sorted({spelt[a:b] for b in range(len(spelt) + 1) for a in range(b - 1)})
    tokens = ["<unk>", "<s>", "</s>", *sorted(letters.alphabet()), *parts]
    merges = [f"{part[:at]} {part[at:]}" for part in parts for at in range(1, len(part))]
    return {"model": "gpt2", "tokens": tokens, "merges": merges, "scores": None, "token_type": None}


def words(tokenizer, text):
    return "|".join(map(tokenizer.decode, tokenizer.encode(text, add_special_tokens=False)))


SPLITS = {
    "falcon": "It|'|s| 4| ½| |123|45|=|é|!|\n| a中| ",
    "deepseek-llm": "It|'|s| |4| |½| |12345|=|é|!|\n| a|中| ",
    "deepseek-coder": "It|'|s| |4| |½| |1|2|3|4|5|=|é|!|\n| a|中| ",
    "mpt": "It|'s| 4| ½| 12345|=|é|!|\n| a中| ",
    "starcoder": "It|'s| |4| |½| |1|2|3|4|5|=|é|!|\n| a中| ",
    "tekken": "It|'s| |4| |½| |1|2|3|4|5|=é|!\n| a中| ",
    "lfm2": "It|'s| |4| |½| |123|45|=é|!\n| a中| ",
    "gpt-4o": "It's| |4| |½| |123|45|=é|!\n| a中| ",
    "glm4": "It|'s| |4| |½| |123|45|=é|!\n| a中| ",
    "stablelm2": "It|'s| |4| |½| |1|2|3|4|5|=é|!\n| a中| ",
    None: "It|'|s| |4| |½| |123|45|=|é|!|\n| a中| ",
}


@pytest.mark.parametrize("pre", SPLITS)
def test_how_text_is_split(tmp_path, pre):
    assert words(opened(tmp_path, pre=pre, **joining_everything(TEXT)), TEXT) == SPLITS[pre]


def test_an_unknown_way_to_split_text_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="by the rule 'novel', which bitlathe does not know"):
        opened(tmp_path, pre="novel", **joining_everything(TEXT))


def test_padding_with_a_letter_leaves_it_text(tmp_path):
    keys = joining_everything("!!")
    tokenizer = opened(tmp_path, pre="gpt-2", padding_token_id=keys["tokens"].index("!"), **keys)
    assert words(tokenizer, "!!") == "!!"
    assert tokenizer.decode(tokenizer.encode("a!"), skip_special_tokens=True) == "a!"


@pytest.mark.parametrize(
    "missing",
    [["scores"], ["token_type"], ["bos_token_id", "eos_token_id", "unknown_token_id"]],
)
def test_sentencepiece_without_optional_keys(tmp_path, missing):
    """They are those of the whole file. Without types, llama.cpp itself would split "<s>"."""
    tokenizer = opened(tmp_path, **dict.fromkeys(missing))
    assert {text: tokenizer.encode(text) for text in RECORDED} == RECORDED
    assert tokenizer.eos_token_id == 2


@pytest.mark.parametrize("key", ["scores", "token_type"])
def test_an_array_that_is_too_short(tmp_path, key):
    with pytest.raises(CheckpointError, match=f"{key} .* an entry for each of its"):
        opened(tmp_path, **{key: [1, 1]})


def with_control_tokens(*texts):
    fields = gguf.GGUFReader(SOURCE).fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    tokens[314 : 314 + len(texts)], types[314 : 314 + len(texts)] = texts, [3] * len(texts)
    return {"tokens": tokens, "token_type": types}


@pytest.mark.parametrize(("name", "expected"), [("Llama", [288, 13, 291]), ("Phi3", [263])])
def test_phi_3s_control_tokens_take_the_space_after_them(tmp_path, name, expected):
    tokenizer = opened(tmp_path, name, **with_control_tokens("<|endoftext|>"))
    assert tokenizer.encode("</s>\na") == [1, 2, *expected]


def test_gemma_4_has_merges_and_bytes_and_always_starts_with_bos(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "a", "▁", "\n", "▁a", "a▁a", "\n\n"]
    types = [2, 3, 3, 6, 6, *[1] * 6]
    keys = {"tokens": tokens, "token_type": types, "merges": ["▁ a", "a ▁a", "\n \n"]}
    tokenizer = opened(tmp_path, model="gemma4", scores=None, add_bos_token=False, **keys)
    assert tokenizer.encode("a a a\n\né") == [1, 9, 8, 10, 3, 4]
    assert tokenizer.decode([8, 10, 3, 4]) == " a\n\né"


def test_gpt_osss_channels_reach_its_parser(tmp_path):
    tokenizer = opened(tmp_path, **with_control_tokens("<|channel|>", "<|other|>"))
    assert Vocabulary(tokenizer).special == {0, 1, 2, 314, 315}
    assert dialect_of("<|channel|><|message|>", tokenizer).shown_marks(None) == {314: "<|channel|>"}
