"""A token's logits depend on the tokens before it, and on nothing else."""

import random

import pytest
import torch
from decoder.twins import FAMILIES, WITH_STATE, new_cache, pair, prompt
from engine.driving import Alone, add, text, twins

from bitlathe._backends import choice
from bitlathe._backends.registry import ready_backend
from bitlathe._engine.sampling import Sampling
from bitlathe._engine.scheduler import Scheduler
from bitlathe_cpu._runtime import instruction_sets


@pytest.fixture(autouse=True)
def _threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def random_request(rng, earlier):
    """Its prompt is new, or parts from an earlier text, or continues one."""
    start = []
    if earlier and rng.random() < 0.7:
        other = rng.choice(earlier)
        start = (other.request.prompt + other.tokens)[: rng.choice([None, rng.randrange(400)])]
    tokens = (start + text(rng.choice([1, 3, 30, 70, 300]), rng.random()))[:600]
    sampling = Sampling(
        rng.choice([0, 1]), repetition_penalty=rng.choice([1, 1.2]), seed=len(tokens)
    )
    options = {"cache_salt": rng.choice([None, "one"]), "top_logprobs": rng.choice([None, 2])}
    options["prompt_logprobs"] = 0 if rng.random() < 0.15 else None
    return (tokens, rng.randint(1, 25), sampling), options


def check_traffic(model, seed, count=8):
    """Random arrivals, forks, cancellations, drafts, threads and shortages."""
    rng, alone, sequences = random.Random(seed), Alone(model), []
    size = Scheduler(model, draft="none").models.runner.bytes_for(700) * rng.choice([1, 2, 20])
    scheduler = Scheduler(model, parallel=rng.randint(2, 6), cache_size=size)
    while scheduler.is_busy or len(sequences) < count:
        if len(sequences) < count and rng.random() < 0.3:
            arguments, options = random_request(rng, sequences)
            truth = alone(*arguments).tokens

            def drafter(at, truth=truth):
                guesses = truth[at : at + rng.randrange(8)]
                return [token if rng.random() < 0.8 else 2 for token in guesses]

            sequences.append(add(scheduler, *arguments, drafter=drafter, **options))
        if sequences and rng.random() < 0.03:
            rng.choice(sequences).is_cancelled = True
        torch.set_num_threads(rng.choice([1, 2, 3]))
        scheduler.step()
        assert scheduler.stats().cache_used_bytes <= size
    torch.set_num_threads(1)
    for sequence in sequences:
        alone.assert_same_bits(sequence)


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setattr(ready_backend("cpu"), "isa", request.param)
    monkeypatch.setattr(choice, "_chosen", {})
    return request.param


@pytest.mark.parametrize("family", FAMILIES)
def test_any_traffic_gives_each_sequence_its_bits(family, isa):
    check_traffic(twins(family)[0], family + isa, count=5)


@pytest.mark.parametrize("family", ["Qwen3_5Moe", "Gemma4 with experts"])
def test_so_does_a_model_wide_enough_to_round_its_activations(family, isa):
    torch.manual_seed(0)
    check_traffic(pair(family, exact=False, hidden_size=512)[0], family + isa)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", WITH_STATE)
def test_more_traffic_for_each_kind_of_state(family, seed):
    check_traffic(twins(family, exact=seed == 0)[0], seed, count=12)


@pytest.mark.parametrize("family", ["Qwen3_5Moe", "Gemma4", "GptOss"])
def test_a_models_own_forward_gives_the_same_bits_however_it_is_called(family):
    model, ids = pair(family, exact=False)[0], prompt(3, 300)
    with torch.no_grad():
        whole, cache = model(ids).logits, new_cache(model)
        parts = ids[1:2].split([1, 2, 3, 57, 200, 1, 1, 35], dim=1)
        pieces = torch.cat([model(it, cache=cache).logits for it in parts], 1)
        ids[1, 128:] = 5
        changed = model(ids[1:2]).logits
    assert torch.equal(pieces[0], whole[1])
    assert torch.equal(changed[0, :128], whole[1, :128])
