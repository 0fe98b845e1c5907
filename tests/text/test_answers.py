"""An answer's stopping point and its text."""

import random

import numpy as np
import pytest
import transformers as tf
from text.chat_model import END, OTHER_END, START, make_model, make_tokenizer
from tokenizers import Tokenizer, decoders, models

from bitlathe._chat.detokenizing import Vocabulary
from bitlathe._chat.generation import Generation
from bitlathe._chat.grammars import Format
from bitlathe._chat.planning import Options, Plan
from bitlathe._engine.sampling import Sampling
from bitlathe._engine.sequence import Request

TOKENIZER, CONFIG = make_tokenizer(), make_model().config


def steps(tokens, tokenizer=TOKENIZER, prompt=(0,), continues_text=False, **options):
    """The new text and the finish after each token, if the model says these."""
    vocabulary, found = Vocabulary(tokenizer, CONFIG), []
    plan = Plan(list(prompt), len(tokens), Options(**options), None, [], continues_text)
    request = Request(plan.prompt, len(tokens), Sampling(temperature=0), vocabulary.ends)
    generation = Generation(plan, request, vocabulary)
    while not (sequence := generation.sequence).is_over:
        sequence.listener(sequence.choose(np.float32(np.arange(300) == tokens[len(found)])))
        found.append(("".join(piece.text for piece in generation.read()), generation.answer.finish))
    return found


def text(tokens, *arguments, **options):
    return "".join(new for new, _ in steps(tokens, *arguments, **options))


@pytest.mark.parametrize("end", [END, OTHER_END])
def test_the_tokenizers_end_token_and_the_configs_both_stop_it(end):
    found = steps([*b"a", START, *b"b", end, *b"c"])
    assert found == [("a", None), ("", None), ("b", None), ("", "stop")]


def test_text_comes_in_whole_characters():
    assert [new for new, _ in steps("é!🙂".encode())] == ["", "é", "!", "", "", "", "🙂"]


def test_any_bytes_read_as_they_do_at_once():
    chance = random.Random(0)
    for data in [b"\x80" * 200, *(chance.randbytes(40) for _ in range(50))]:
        assert text(data) == data.decode(errors="replace")


@pytest.mark.parametrize(
    ("said", "stop", "expected", "finish"),
    [
        ("a aab c", ["ab"], "a a", "stop"),
        ("abcd", ["cd", "bcd"], "a", "stop"),
        ("abcd", ["abx", ""], "abcd", "length"),
        ("xab", ["abc"], "xab", "length"),
        ("a🙂b", ["🙂"], "a", "stop"),
    ],
)
def test_stop_strings(said, stop, expected, finish):
    assert text(said.encode(), stop=stop) == expected
    assert steps(said.encode(), stop=stop)[-1][1] == finish


def sentencepiece():
    words = ["<s>", "▁a", "a", "▁b", "▁", "<0xC3>", "<0xA9>", "<0x0A>", "▁▁▁▁"]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def test_sentencepiece_spaces_and_bytes():
    tokenizer, said = sentencepiece(), [3, 0, 1, 4, 4, 5, 6, 5, 6, 3]
    assert text(said, tokenizer, [1]) == "b a  éé b"
    assert text(said, tokenizer, [1], continues_text=True) == " b a  éé b"
    assert text([3, 5, 6, 5], tokenizer, [1]) == "bé\ufffd"
    assert text([3, 5, 6, 6, 3], tokenizer, [1]) == "bé\ufffd b"
    assert list(map(Vocabulary(tokenizer).bytes_of, [3, 5, 6])) == [b" b", b"\xc3", b"\xa9"]


@pytest.mark.parametrize("prompt", [[1, 7], [1, 4], [4], [1, 5, 6], [1, 0], [5, 6] * 3, [1, 7, 7]])
def test_a_continuation_keeps_all_its_spaces(prompt):
    assert text([8, 2], sentencepiece(), prompt, continues_text=True) == "    a"


def test_so_does_an_answer_that_follows_a_lines_end():
    assert text([8, 2], sentencepiece(), [1, 7]) == "    a"


def test_so_does_an_answer_that_has_a_format():
    assert text([8, 2], sentencepiece(), [1, 0], format=Format("regex", " +a")) == "    a"


def test_logprobs_spell_each_byte():
    assert b"".join(map(Vocabulary(TOKENIZER).bytes_of, range(256))) == bytes(range(256))
