"""Answers that share steps and caches are those that transformers gives for each alone."""

import pytest
import torch
import transformers as tf
from models.zoo import TEXT, build
from text.chat_model import greedy_tokens, make_model, make_tokenizer

from bitlathe._chat.answers import Answer, Request
from bitlathe._chat.engine import Engine
from bitlathe._engine.sampling import Sampling

TOKENIZER, GREEDY = make_tokenizer(), Sampling(temperature=0)
SHARED = list(b"A system prompt that two conversations share. ")
LIVELY = TEXT | {"initializer_range": 0.2}
OTHERS = {
    "t5": lambda: build("t5"),
    "gpt2": lambda: build("gpt2"),
    "llava": lambda: build("llava"),
    "sliding": lambda: tf.MistralForCausalLM(tf.MistralConfig(**LIVELY, sliding_window=8)),
    "mamba": lambda: tf.MambaForCausalLM(tf.MambaConfig(**LIVELY)),
    "hybrid": lambda: tf.Lfm2ForCausalLM(tf.Lfm2Config(**LIVELY, full_attn_idxs=[1])),
}


def submit(engine, prompt, count=6, listener=lambda piece: None):
    engine.scheduler.waiting.append(
        Answer(Request(prompt, count, GREEDY), engine.vocabulary, listener)
    )
    return engine.scheduler.waiting[-1]


def drain(engine):
    steps = 0
    while engine.scheduler.is_busy:
        engine.scheduler.step()
        steps += 1
    return steps


def ask(engine, prompt):
    answer = engine.run(Request(prompt, 6, GREEDY), lambda text: None)
    assert answer.tokens == greedy_tokens(engine.model, prompt, 6)
    return answer


def test_answers_share_steps_and_a_long_prompt_holds_up_nobody():
    engine = Engine(make_model(2048), TOKENIZER, parallel=3)
    short = [submit(engine, list(word), 30) for word in (b"one", b"two")]
    engine.scheduler.step()
    long, waiting = submit(engine, SHARED * 20), submit(engine, list(b"four"))
    for _ in range(4):
        engine.scheduler.step()
    assert [len(answer.tokens) for answer in (*short, long, waiting)] == [5, 5, 0, 0]
    assert drain(engine) <= 26
    for answer in (*short, long, waiting):
        request = answer.request
        assert answer.tokens == greedy_tokens(engine.model, request.prompt, request.max_tokens)


def test_a_short_prompt_passes_a_long_one_which_still_moves_on():
    engine = Engine(make_model(2048), TOKENIZER, parallel=2)
    long = submit(engine, SHARED * 30)
    for first in range(4):
        short = submit(engine, [first] * 384, 1)
        engine.scheduler.step()
        assert (len(short.tokens), len(long.tokens)) == (1, 0)
    for _ in range(2):  # 868 of its 1,380 tokens are left
        engine.scheduler.step()
    assert len(long.tokens) == 1
    drain(engine)
    assert long.tokens == greedy_tokens(engine.model, long.request.prompt, 6)


def test_a_prompt_that_waits_for_anothers_start_holds_up_nobody():
    engine = Engine(make_model(2048), TOKENIZER, parallel=3)
    alike = [submit(engine, [*SHARED * 30, last]) for last in b"ab"]
    short = submit(engine, list(b"short"))
    engine.scheduler.step()
    assert [len(answer.tokens) for answer in (*alike, short)] == [0, 0, 1]
    drain(engine)
    assert alike[1].cached_tokens == len(SHARED) * 30


def test_two_conversations_keep_their_own_caches():
    engine = Engine(make_model(), TOKENIZER, parallel=4)
    first, second = (ask(engine, [*SHARED, *words]) for words in (b"Hello there", b"Good day"))
    assert (first.cached_tokens, second.cached_tokens) == (0, len(SHARED))
    for earlier in (first, second):
        so_far = earlier.request.prompt + earlier.tokens
        assert ask(engine, [*so_far, *b"And?"]).cached_tokens == len(so_far) - 1
    again = first.request.prompt
    assert ask(engine, again).cached_tokens == len(again) - 1


def test_prompts_that_arrive_together_read_their_common_part_once():
    engine, system = Engine(make_model(2048), TOKENIZER, parallel=4), SHARED * 15
    prompts = [[*system, *words] for words in (b"Hello", b"Good day", b"Hello")] + [list(b"Other")]
    answers = [submit(engine, prompt) for prompt in prompts]
    drain(engine)
    assert [answer.cached_tokens for answer in answers] == [0, len(system), len(system) + 4, 0]
    for answer, prompt in zip(answers, prompts, strict=True):
        assert answer.tokens == greedy_tokens(engine.model, prompt, 6)


def test_an_answer_does_not_wait_for_the_prompt_of_one_that_has_left():
    engine, prompt = Engine(make_model(2048), TOKENIZER, parallel=2), SHARED * 15
    leaving, staying = submit(engine, prompt), submit(engine, prompt)
    engine.scheduler.step()
    leaving.is_cancelled = True
    drain(engine)
    assert (leaving.tokens, staying.tokens) == ([], greedy_tokens(engine.model, prompt, 6))
    assert 0 < staying.cached_tokens < len(prompt) - 1


def test_old_caches_are_dropped():
    engine = Engine(make_model(), TOKENIZER, parallel=2)
    prompts = [[first, *SHARED] for first in b"abcba"]
    assert [ask(engine, prompt).cached_tokens for prompt in prompts] == [0, 0, 0, len(SHARED), 0]


def test_a_cancelled_answer_gets_no_more_work():
    engine = Engine(make_model(), TOKENIZER)
    running, waiting, last = (submit(engine, list(word)) for word in (b"a", b"b", b"c"))
    engine.scheduler.step()
    running.is_cancelled = waiting.is_cancelled = True
    drain(engine)
    assert [len(answer.tokens) for answer in (running, waiting, last)] == [1, 0, 6]


def test_a_failed_step_is_reported_and_the_engine_goes_on():
    engine, heard = Engine(make_model(), TOKENIZER), []
    submit(engine, [9999], listener=heard.append)
    drain(engine)
    assert [type(error) for error in heard] == [IndexError]
    ask(engine, SHARED)


@pytest.mark.parametrize("name", OTHERS)
def test_other_kinds_of_model_over_several_turns(name):
    torch.manual_seed(0)
    model = OTHERS[name]().eval()
    if model.config.is_encoder_decoder:
        model.generation_config.decoder_start_token_id = 0
    engine, prompt = Engine(model, TOKENIZER), list(range(20, 40))
    first = ask(engine, prompt)
    ask(engine, [*prompt, *first.tokens, 50, 51])
    ask(engine, [*prompt, 52])


@pytest.mark.parametrize(
    "rule", [{"no_repeat_ngram_size": 1}, {"suppress_tokens": list(b"aeiouwxyz")}]
)
def test_the_generation_configs_other_rules_hold(rule):
    model = make_model()
    plain = greedy_tokens(model, SHARED, 6)
    model.generation_config.update(**rule)
    assert ask(Engine(model, TOKENIZER), SHARED).tokens != plain
