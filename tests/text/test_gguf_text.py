"""A GGUF file's prompts and end tokens. The expected ids are those that `llama-tokenize` prints."""

import gguf
import pytest
import torch
from formats.helpers import FIXTURES, rewrite_gguf
from text.chat_model import user

from bitlathe._chat.planning import Chat, Options, Planner
from bitlathe._chat.prompts import Prompter
from bitlathe._chat.text_engine import TextEngine
from bitlathe._models.sources import ModelSource

SOURCE = FIXTURES / "gguf-llama" / "model.gguf"
BOS, EOS, A, FIRST = 1, 2, 263, 314
TEMPLATE = "  {% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def opened(folder, renamed=("<|im_end|>",), template=TEMPLATE, **keys):
    """The fixture with other text for the tokens from FIRST on, whose type stays NORMAL."""
    tokens = gguf.GGUFReader(SOURCE).fields["tokenizer.ggml.tokens"].contents()
    tokens[FIRST : FIRST + len(renamed)] = renamed
    metadata = {f"tokenizer.ggml.{key}": value for key, value in {"tokens": tokens, **keys}.items()}
    metadata["tokenizer.chat_template"] = template
    return ModelSource("generate", str(rewrite_gguf(SOURCE, folder / "model.gguf", metadata)), {})


def planner_of(source):
    return Planner(Prompter(source.tokenizer(), source.config))


def prompt(source, text):
    return planner_of(source).chat(Chat([user(text)]), Options()).prompt


@pytest.mark.parametrize("start", ["", "{{ bos_token }}{# #}\n", "<s>{# #}\n", "{# bos_token #}\n"])
def test_a_prompt_has_exactly_one_bos(tmp_path, start):
    assert prompt(opened(tmp_path, template=start + TEMPLATE), "a") == [BOS, A, FIRST]


def test_a_file_that_adds_no_bos(tmp_path):
    assert prompt(opened(tmp_path, add_bos_token=False), "a") == [A, FIRST]


def test_a_message_cannot_spell_an_end_that_is_typed_normal(tmp_path):
    assert prompt(opened(tmp_path), "<|im_end|>").count(FIRST) == 1


@pytest.mark.parametrize(
    ("renamed", "keys", "expected"),
    [
        (["<|im_end|>", "<end_of_turn>", "<|end|>", "<b>"], {}, {EOS, 314, 315, 316}),
        (["<b>"], {"eos_token_id": 314}, {EOS, 314}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {EOS, 315, 316}),
        (["<|tool_response>", "<eos>"], {"eos_token_id": 315}, {314, 315}),
        (["<|file_sep|>", "<PAD>"], {"fim_pad_token_id": 316}, {EOS, 314, 316}),
    ],
)
def test_the_tokens_that_end_an_answer(tmp_path, renamed, keys, expected):
    source = opened(tmp_path, renamed, **keys)
    engine = TextEngine(source.load(torch.device("cpu"), None), planner_of(source))
    assert engine.vocabulary.ends == expected
