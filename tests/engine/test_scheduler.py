"""Who gets a step, what is reused, and whose failure is whose."""

import pytest
import torch
from decoder.twins import FAMILIES, WITH_STATE, pair
from engine.driving import Alone, add, ask, drain, error_from_twin, text, twins
from text.chat_model import greedy_tokens, make_model

from bitlathe._engine.scheduler import Scheduler


def scheduler_of(family="Llama", **settings):
    return Scheduler(twins(family)[0], draft="none", **settings)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "Phi3"])
def test_a_batch_has_the_twins_logits_past_windows_and_pages(family):
    model, twin = twins(family, exact=True)
    scheduler = Scheduler(model)
    assert scheduler.models.speculator, "it does not run natively"
    sequences = [add(scheduler, text(length, length), 12) for length in (1, 57, 250, 530)]
    drain(scheduler)
    assert max(error_from_twin(it, twin) for it in sequences) < 1e-4


def test_a_text_that_outgrows_its_short_frequencies_is_read_again():
    model, twin = twins("Phi3", exact=True)
    scheduler = Scheduler(model)
    sequences = [add(scheduler, text(length), 12) for length in (10, 26, 40)]
    drain(scheduler)
    for sequence in sequences:
        expected = greedy_tokens(twin, sequence.request.prompt, 12, use_cache=False)
        assert sequence.tokens == expected


def test_answers_share_steps_and_a_long_prompt_holds_up_nobody():
    scheduler = scheduler_of(parallel=3)
    short = [add(scheduler, text(3, seed), 30) for seed in (1, 2)]
    scheduler.step()
    long, waiting = add(scheduler, text(900)), add(scheduler, text(4, 3))
    for _ in range(4):
        scheduler.step()
    assert [len(it.tokens) for it in (*short, long, waiting)] == [5, 5, 0, 0]
    assert drain(scheduler) <= 26


def test_a_short_prompt_passes_a_long_one_which_still_moves_on():
    scheduler = scheduler_of(parallel=2)
    long = add(scheduler, text(1000))
    for seed in range(1, 5):
        short = add(scheduler, text(384, seed), 1)
        scheduler.step()
        assert (len(short.tokens), len(long.tokens)) == (1, 0)
    scheduler.step()  # 488 of its tokens are left
    assert len(long.tokens) == 1


def test_a_prompt_that_waits_for_anothers_start_holds_up_nobody():
    scheduler = scheduler_of(parallel=3)
    alike = [add(scheduler, [*text(960), last]) for last in (2, 3)]
    short = add(scheduler, text(5, 1))
    scheduler.step()
    assert [len(it.tokens) for it in (*alike, short)] == [0, 0, 1]
    drain(scheduler)
    assert alike[1].cached_tokens == 960


def test_an_answer_does_not_wait_for_the_prompt_of_one_that_has_left():
    scheduler = scheduler_of()
    leaving, staying = add(scheduler, text(700)), add(scheduler, text(700))
    scheduler.step()
    leaving.is_cancelled = True
    drain(scheduler)
    assert (len(leaving.tokens), len(staying.tokens), staying.cached_tokens) == (0, 6, 512)


@pytest.mark.parametrize("family", ["Llama", "GptOss", *WITH_STATE])
def test_a_system_prompt_and_the_last_turn_are_reused(family):
    scheduler, alone, system = scheduler_of(family), Alone(twins(family)[0]), text(400)
    first, second = (ask(scheduler, system + text(20, seed), 40) for seed in (1, 2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 384)
    alone.assert_same_bits(second)
    for earlier in (first, second):
        so_far = earlier.request.prompt + earlier.tokens
        later = ask(scheduler, so_far + text(9, 3))
        assert later.cached_tokens == len(so_far) - 1
        alone.assert_same_bits(later)


@pytest.mark.parametrize("family", ["Llama", *WITH_STATE])
def test_prompts_that_arrive_together_read_their_common_part_once(family):
    scheduler = scheduler_of(family)
    sequences = [add(scheduler, text(330) + text(90, seed)) for seed in (1, 2, 3)]
    drain(scheduler)
    assert [it.cached_tokens for it in sequences] == [0, 320, 320]


def test_nobody_can_spell_out_a_prompt_from_what_was_cached():
    scheduler, start, secret = scheduler_of(), text(70), [7, 3, 9, 4]
    ask(scheduler, start + secret + text(9, 1))
    ask(scheduler, start + secret, cache_salt="owner")
    for guess in ([8, 8, 8, 8], [7, 8, 8, 8], [7, 3, 9, 8]):
        assert ask(scheduler, [*start, *guess, 2]).cached_tokens == 64
        assert ask(scheduler, start + guess, cache_salt=str(guess)).cached_tokens == 0
    assert ask(scheduler, [*start, 7, 3, 8, 8], cache_salt="owner").cached_tokens == 72


def test_a_cancelled_answer_gets_no_more_work():
    scheduler = scheduler_of(parallel=1)
    running, waiting, last = (add(scheduler, [token]) for token in (2, 3, 4))
    scheduler.step()
    running.is_cancelled = waiting.is_cancelled = True
    drain(scheduler)
    assert [len(it.tokens) for it in (running, waiting, last)] == [1, 0, 6]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "has 0 tokens"), ([2] * 1024, "1 to 1023"), ([100], "not have"), ([-1], "not have")],
)
def test_a_bad_prompt_fails_alone(prompt, message):
    scheduler = scheduler_of()
    bad, good = add(scheduler, prompt), add(scheduler, text(5))
    drain(scheduler)
    assert message in str(bad.errors[0])
    assert (len(good.tokens), good.errors) == (6, [])


@pytest.mark.parametrize("family", ["Llama", "Qwen3_5"])
def test_a_step_that_fails_is_blamed_on_its_cause_and_advances_nobody_twice(family, monkeypatch):
    scheduler = scheduler_of(family)
    plan = scheduler.models.runner.plan

    def run(x, step, run=plan.run):
        result = run(x, step)
        if 99 in step.token_ids[-3:] and step.positions[-1] == 2:
            raise RuntimeError("planted")
        return result

    monkeypatch.setattr(plan, "run", run)
    good = [add(scheduler, text(9, seed), 12) for seed in (1, 2)]
    for _ in range(3):
        scheduler.step()
    bad = add(scheduler, [99] * 3)
    drain(scheduler)
    assert list(map(str, bad.errors)) == ["planted"]
    for sequence in good:
        Alone(twins(family)[0]).assert_same_bits(sequence)


def test_a_prompts_logprobs_are_the_twins():
    model, twin = twins("Qwen3_5", exact=True)
    scheduler, prompt = Scheduler(model), text(150)
    ask(scheduler, prompt)
    sequence = ask(scheduler, prompt, 0, prompt_logprobs=1)
    with torch.no_grad():
        expected = twin(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    got = torch.tensor([[value for _, value in row] for row in sequence.prompt_logprobs])
    torch.testing.assert_close(got[:, 0], expected[range(149), prompt[1:]], atol=1e-4, rtol=0)
    torch.testing.assert_close(got[:, 1], expected.amax(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].input_layernorm.weight.data.mul_(-1),
        lambda model: model.model.layers[0].mlp.down_proj.weight.mul_(-1),
        lambda model: model.model.layers[0].mlp.register_forward_hook(lambda *args: -args[2]),
    ],
)
def test_a_changed_model_uses_nothing_that_it_cached(change):
    model, twin = pair()
    scheduler = Scheduler(model)
    scheduler.refresh()
    ask(scheduler, text(70))
    scheduler.refresh()
    assert ask(scheduler, text(70)).cached_tokens
    with torch.no_grad():
        change(model), change(twin)
    scheduler.refresh()
    assert error_from_twin(ask(scheduler, text(70)), twin) < 1e-4


def test_the_context_is_the_one_that_yarn_gives():
    model, twin = pair("Qwen3", max_position_embeddings=32)
    assert error_from_twin(ask(Scheduler(model), text(100)), twin) < 1e-4


@pytest.mark.parametrize(
    "rule", [{"no_repeat_ngram_size": 1}, {"suppress_tokens": list(b"aeiouwxyz")}]
)
def test_the_generation_configs_other_rules_hold(rule):
    model, prompt = make_model(), list(b"A system prompt that two conversations share. ")
    plain = greedy_tokens(model, prompt, 6)
    model.generation_config.update(**rule)
    assert plain != ask(Scheduler(model), prompt).tokens == greedy_tokens(model, prompt, 6)
