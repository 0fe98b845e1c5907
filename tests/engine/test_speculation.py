"""Drafts save steps, and never change a token."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers as tf
from decoder.twins import FAMILIES, GEMMA4, SIZES, WITH_STATE, enliven, pair
from engine.driving import GREEDY, Alone, add, ask, drain, text, twins
from models.zoo import quantized_with_twin

from bitlathe._engine.sampling import Sampling
from bitlathe._engine.scheduler import Scheduler
from bitlathe._engine.speculation.costs import Costs
from bitlathe._engine.speculation.lookup import Lookup

PENALIZED = Sampling(0.9, repetition_penalty=1.3, frequency_penalty=0.5, seed=5)


@pytest.mark.parametrize("family", FAMILIES)
def test_right_wrong_and_random_drafts_give_the_same_bits(family):
    model, rng = twins(family)[0], random.Random(0)
    scheduler, alone = Scheduler(model), Alone(model)
    for sampling in (GREEDY, PENALIZED):
        expected = alone(text(25), 60, sampling, top_logprobs=2)
        truth, shares = expected.tokens, []
        for drafter in (
            lambda at, truth=truth: truth[at : at + 9],
            lambda at, truth=truth: [(token + 1) % 100 for token in truth[at : at + 9]],
            lambda at, truth=truth: [*truth[at : at + rng.randrange(5)], *text(4, rng.random())],
        ):
            sequence = ask(scheduler, text(25), 60, sampling, drafter=drafter, top_logprobs=2)
            assert sequence.heard == expected.heard
            assert sequence.logits.tobytes() == expected.logits.tobytes()
            shares.append(sequence.accepted_tokens / sequence.drafted_tokens)
        assert shares[0] == 1 > shares[2] > shares[1] == 0


@pytest.mark.parametrize("family", WITH_STATE)
def test_an_end_or_a_stop_within_a_draft_ends_the_answer_there(family):
    model = twins(family)[0]
    scheduler, alone = Scheduler(model), Alone(model)
    truth = alone(text(60), 12, PENALIZED).tokens
    sequence = ask(scheduler, text(60), 12, PENALIZED, lambda at: truth[at:], ends={truth[4]})
    assert (sequence.tokens, sequence.finish) == (truth[: truth.index(truth[4]) + 1], "stop")
    later = ask(scheduler, text(60) + sequence.tokens + text(5, 1))
    assert later.cached_tokens == 59 + len(sequence.tokens)
    alone.assert_same_bits(later)


def test_a_prediction_saves_steps_and_no_other_clients_text_does():
    scheduler = Scheduler(twins("Llama")[0])
    truth = ask(scheduler, text(20), 60, PENALIZED).tokens
    again = add(scheduler, text(20), 60, PENALIZED)
    assert drain(scheduler) > 50
    predicted = add(scheduler, text(20), 60, PENALIZED, prediction=truth)
    assert drain(scheduler) < 12
    assert again.tokens == predicted.tokens == truth


def test_none_turns_all_drafts_off():
    scheduler = Scheduler(twins("Llama")[0], draft="none")
    assert ask(scheduler, [5, 6] * 20, 20, drafter=lambda at: [5]).drafted_tokens == 0


def test_drafts_shrink_as_the_batch_fills_and_for_experts():
    def drafted(family, count):
        scheduler = Scheduler(twins(family)[0])
        sequences = [add(scheduler, text(30, seed) * 2, 30, PENALIZED) for seed in range(count)]
        for sequence in sequences:
            sequence.request.prediction[:] = text(30, 99)
        scheduler.step(), scheduler.step()
        drain(scheduler)
        return sum(it.drafted_tokens for it in sequences) / count

    assert drafted("Llama", 1) > max(drafted("Llama", 16), drafted("Mixtral", 1))


def test_the_lookup_continues_the_longest_match():
    prompt = [1, 2, 3, 4, 5, 6, 9, 9, 3, 4, 7, 7, 1, 2, 3, 4]
    assert [token for token, _ in Lookup(prompt, []).guess(prompt, 2)] == [5, 6]
    assert Lookup([1, 2, 3], []).guess([1, 2, 3], 4) == []


def test_costs_are_learnt_through_noise_and_drift():
    costs, rng = Costs(has_experts=False), random.Random(0)
    for step in range(600):
        rows = rng.choice([1, 2, 4, 8])
        costs.learn(rows, (1 + step / 300) * rows**0.7 * rng.uniform(0.9, 1.1))
    assert [costs.of(rows) for rows in (2, 8)] == pytest.approx([2**0.7, 8**0.7], rel=0.1)


@pytest.mark.parametrize("family", ["Llama", "GptOss", *WITH_STATE])
@pytest.mark.parametrize("is_alike", [True, False])
def test_a_second_model_drafts(family, is_alike):
    model = twins(family)[0]
    draft = twins(family, exact=True)[0] if is_alike else twins("Qwen3_5Moe")[0]
    scheduler, alone = Scheduler(model, draft=draft), Alone(model)
    sequences = [add(scheduler, text(length, length), 50) for length in (3, 60)]
    drain(scheduler)
    sequences.append(ask(scheduler, text(60, 60) + sequences[1].tokens + [7], 30))
    for sequence in sequences:
        alone.assert_same_bits(sequence)
    assert sum(it.accepted_tokens for it in sequences) > 50 * is_alike - 1


def test_a_draft_that_does_not_fit_is_refused_by_name():
    model, twin = twins("Llama")
    with pytest.raises(ValueError, match=r"LlamaForCausalLM cannot be the draft.*not quantized"):
        Scheduler(model, draft=twin)


def assistant_pair(width=64):
    sizes = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "hidden_size": 32}
    text_config = copy.deepcopy(SIZES | GEMMA4 | sizes | {"num_kv_shared_layers": 2})
    config = tf.Gemma4AssistantConfig(text_config=text_config, backbone_hidden_size=width)
    return quantized_with_twin(enliven(tf.Gemma4AssistantForCausalLM(config).eval()), group_size=32)


@pytest.mark.parametrize("length", [9, 70])
def test_gemmas_assistant_has_the_logits_that_it_has_in_transformers(length, drafted_logits):
    (model, twin), (assistant, its_twin) = pair("Gemma4"), assistant_pair()
    ours, theirs = drafted_logits, []
    sequence = ask(Scheduler(model, draft=assistant), text(length), 12)
    Alone(model).assert_same_bits(sequence)

    its_twin.register_forward_hook(lambda *args: theirs.append(args[2].logits[0, -1].numpy()))
    its_twin.config.text_config.sliding_window -= 1  # its mask counts both ends
    its_twin.generation_config.num_assistant_tokens = 3
    twin.generate(torch.tensor([text(length)]), assistant_model=its_twin, max_new_tokens=12)
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-4)


def test_another_models_assistant_is_refused():
    with pytest.raises(ValueError, match=r"Gemma4AssistantForCausalLM.*width 96, not 64"):
        Scheduler(twins("Gemma4")[0], draft=assistant_pair(96)[0])
