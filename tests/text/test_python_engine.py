"""`bitlathe.Engine`, with transformers' generation as the oracle."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from server import scripted
from text.chat_model import greedy, make_model, make_tokenizer, prompt_of, user
from transformers import AutoTokenizer

import bitlathe

HI, TOKENIZER = [user("Hi")], make_tokenizer()


def quantized():
    model = make_model()
    bitlathe.quantize(model, bits=8, exact=True)
    return model


@pytest.fixture(scope="module")
def floats():
    model = quantized()
    bitlathe.dequantize(model)
    return model


@pytest.fixture(scope="module")
def engine():
    return bitlathe.Engine(quantized(), TOKENIZER, parallel=2, cache_size="8MB")


def test_texts_tokens_and_conversations_in_one_batch(engine, floats):
    answers = engine.generate(["one", list(b"two"), torch.tensor([65]), HI], max_new_tokens=8)
    prompts = [list(b"one"), list(b"two"), [65], prompt_of(*HI)]
    assert [it.text for it in answers] == [greedy(floats, prompt, 8) for prompt in prompts]
    assert [bytes(it.tokens).decode() for it in answers] == [it.text for it in answers]
    assert [(it.finish, it.prompt_tokens) for it in answers] == [
        ("length", len(p)) for p in prompts
    ]
    assert engine.generate("one", max_new_tokens=8)[0].text == answers[0].text
    assert engine.generate([]) == []


def test_a_float_model_runs_too(floats):
    answer = bitlathe.Engine(floats, TOKENIZER).chat(HI, max_new_tokens=8)
    assert answer.text == greedy(floats, prompt_of(*HI), 8)


def test_a_conversation_is_read_once(engine, floats):
    messages = [user("A first turn.")]
    first = engine.chat(messages, max_new_tokens=8)
    messages += [first.message, user("And?")]
    second = engine.chat(messages, max_new_tokens=8)
    assert second.cached_tokens == first.prompt_tokens + 7
    assert second.text == greedy(floats, prompt_of(*messages), 8)


def test_streams_may_be_interleaved_or_dropped(engine, floats):
    one, two, dropped = (engine.generate(it, stream=True, max_new_tokens=30) for it in "abc")
    texts = [next(one).text, next(dropped) and next(two).text]
    dropped.close()
    texts = [
        text + "".join(it.text for it in rest) for text, rest in zip(texts, (one, two), strict=True)
    ]
    assert texts == [one.answer.text, two.answer.text] == [greedy(floats, [it], 30) for it in b"ab"]
    assert dropped.answer.finish is None


def test_threads_share_an_engine(engine, floats):
    def ask(text):
        return engine.chat([user(text)], max_new_tokens=20).text

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(ask, "abcdef"))
    assert found == [greedy(floats, prompt_of(user(text)), 20) for text in "abcdef"]


def test_seeds_stop_strings_and_formats(engine, floats):
    def texts(**options):
        return [it.text for it in engine.generate(["a", "a"], max_new_tokens=16, **options)]

    assert texts(temperature=2, seed=1) == texts(temperature=2, seed=1)
    assert len({*texts(temperature=2, seed=1), *texts(temperature=2, seed=5)}) == 4
    text = greedy(floats, list(b"a"), 16)
    assert texts(stop=text[5:9]) == [text[:5]] * 2
    assert texts(regex="7{3}") == ["777"] * 2
    assert json.loads(texts(json_schema={"const": "1"})[0]) == "1"


def test_a_draft_model_changes_nothing(floats):
    engine = bitlathe.Engine(quantized(), TOKENIZER, draft=quantized())
    assert engine.chat(HI, max_new_tokens=40).text == greedy(floats, prompt_of(*HI), 40)


def test_a_changed_model_is_not_answered_from_the_cache():
    model, prompt = quantized(), list(b"A prompt that is kept. " * 5)
    engine = bitlathe.Engine(model, TOKENIZER)
    before = engine.generate([prompt], max_new_tokens=8)[0].text
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight.neg_()
    assert before != engine.generate([prompt], max_new_tokens=8)[0].text == greedy(model, prompt, 8)


def test_a_stream_follows_a_weight_that_is_replaced_between_its_pieces():
    model = quantized()
    stream = bitlathe.Engine(model, TOKENIZER, draft="none").generate(
        "a", max_new_tokens=12, stream=True
    )
    start, norm = next(stream).text, model.model.layers[0].input_layernorm
    norm.weight.data = -norm.weight.data
    assert "".join(it.text for it in stream) == greedy(model, list(f"a{start}".encode()), 11)


def test_a_draft_whose_memory_has_moved_is_planned_again(floats):
    draft = quantized()
    engine = bitlathe.Engine(quantized(), TOKENIZER, draft=draft)
    cached = [engine.generate("abc", max_new_tokens=4)[0].cached_tokens for _ in range(2)]
    draft.share_memory()
    answer = engine.generate("abc", max_new_tokens=20)[0]
    assert (cached, answer.cached_tokens) == ([0, 2], 0)
    assert answer.text == greedy(floats, list(b"abc"), 20)


def test_an_interrupt_that_loses_a_last_token_ends_its_stream(monkeypatch):
    from bitlathe._engine import sequence

    def interrupted(*token):
        raise KeyboardInterrupt

    engine = bitlathe.Engine(quantized(), TOKENIZER)
    stream = engine.generate("a", max_new_tokens=2, stream=True)
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(sequence, "Token", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.generate("b")
    with pytest.raises(InterruptedError):
        next(stream)


def test_it_works_after_an_interrupt():
    model, calls = quantized(), []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt

    model.model.layers[1].register_forward_hook(interrupt)
    engine = bitlathe.Engine(model, TOKENIZER)
    with pytest.raises(KeyboardInterrupt):
        engine.chat(HI)
    assert engine.chat(HI, max_new_tokens=8).text == greedy(model, prompt_of(*HI), 8)


def test_reasoning_and_a_tool_loop(tmp_path):
    def weather(city: str):
        """Tells the weather.

        Args:
            city: Its name.
        """

    folder = scripted.save(tmp_path)
    engine = bitlathe.Engine(bitlathe.load(folder), AutoTokenizer.from_pretrained(folder))
    *thought, last = stream = engine.chat(HI, tools=[weather], stream=True)
    assert "".join(it.reasoning for it in thought) == stream.answer.reasoning == scripted.DOUBT
    assert stream.answer.tool_calls == [last.tool_call]
    assert (last.tool_call.name, last.tool_call.arguments) == ("weather", {"city": "Rome"})
    result = {"role": "tool", "tool_call_id": last.tool_call.id, "content": "Sun"}
    answer = engine.chat([*HI, stream.answer.message, result], tools=[weather])
    assert (answer.text, answer.finish) == ("It is sunny.", "stop")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda it: it.generate([1, 2]), TypeError, "got int among them"),
        (lambda it: it.generate(None), TypeError, "prompts must be"),
        (lambda it: it.generate(TOKENIZER(["a"])), TypeError, "got BatchEncoding among them"),
        (lambda it: it.generate(HI[0]), TypeError, "got dict among them"),
        (lambda it: it.generate("a", top_p="1"), TypeError, "top_p must be a number"),
        (lambda it: it.generate("a", stop=5), TypeError, "take strings"),
        (lambda _: bitlathe.Engine(quantized(), TOKENIZER, draft=False), ValueError, "a model"),
        (lambda it: it.generate([[999]]), ValueError, "has token 999"),
        (lambda it: it.generate(["a", "a" * 600]), ValueError, "fewer than 512"),
        (lambda it: it.generate(["a", "b"], stream=True), ValueError, "takes one prompt"),
        (lambda it: it.generate("a", do_sample=True), TypeError, "no option 'do_sample'"),
        (lambda it: it.generate("a", max_new_tokens=1.5), TypeError, "must be an integer"),
        (lambda it: it.generate("a", temperature=-1), ValueError, "temperature must be"),
        (lambda it: it.generate("a", regex="a", grammar="a"), ValueError, "only one of"),
        (lambda it: it.chat("Hi"), ValueError, "messages must be a list"),
        (lambda _: bitlathe.Engine(torch.nn.ReLU(), TOKENIZER), TypeError, "generates text"),
        (lambda _: bitlathe.Engine(quantized(), "name"), TypeError, "tokenizer must be"),
        (lambda _: bitlathe.Engine(quantized(), TOKENIZER, context=999), ValueError, "512"),
        (lambda _: bitlathe.Engine(quantized(), TOKENIZER, cache_size="x"), ValueError, "4GB"),
        (lambda _: bitlathe.Engine(quantized(), TOKENIZER, cache_size=1.5), TypeError, "integer"),
    ],
)
def test_bad_arguments(engine, call, error, message):
    with pytest.raises(error, match=message):
        call(engine)
