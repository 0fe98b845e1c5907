"""Tokens are drawn from the distribution that transformers' logits processors give."""

import numpy as np
import pytest
import torch
import transformers as tf

from bitlathe import BitlatheError
from bitlathe._engine.sampling import Sampler, Sampling, largest

DRAWS = 3000


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({"top_k": 0}, []),
        (
            {"temperature": 2.0, "top_k": 7},
            [tf.TemperatureLogitsWarper(2.0), tf.TopKLogitsWarper(7)],
        ),
        ({"top_k": 0, "top_p": 0.6}, [tf.TopPLogitsWarper(0.6)]),
        ({"top_k": 12, "top_p": 0.8}, [tf.TopKLogitsWarper(12), tf.TopPLogitsWarper(0.8)]),
        ({"top_k": 9000, "min_p": 0.1}, [tf.MinPLogitsWarper(0.1)]),
    ],
)
def test_the_distribution(settings, processors):
    logits = torch.randn(1, 2500, generator=torch.Generator().manual_seed(3)) * 3
    expected = tf.LogitsProcessorList(processors)(None, logits).softmax(-1)[0].numpy()
    sampler = Sampler(Sampling(**settings, seed=0), [1])
    counts = np.bincount([sampler.sample(logits[0].numpy()) for _ in range(DRAWS)], minlength=2500)
    assert not counts[expected == 0].any()
    # Five standard deviations of each count, and room for a rare token to come up.
    assert (abs(counts - DRAWS * expected) < 5 * np.sqrt(DRAWS * expected) + 3).all()


@pytest.mark.parametrize("size", [5, 1024, 3000, 50_000])
@pytest.mark.parametrize("count", [1, 5, 2000])
def test_the_largest_values(size, count):
    values = torch.randperm(size, generator=torch.Generator().manual_seed(0)).float()
    assert largest(values.numpy(), count).tolist() == values.topk(min(count, size))[1].tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.2}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2.0}, [0, 0, 0, 0, 0]),  # the prompt has 1, but 2 is too low
        ({"logit_bias": {2: 4.0}}, [2, 2, 2, 2, 2]),
    ],
)
def test_penalties_and_biases(settings, expected):
    sampler, logits = Sampler(Sampling(temperature=0, **settings), [1]), np.float32([3, 2, 0])
    assert [sampler.sample(logits) for _ in expected] == expected
    assert logits.tolist() == [3, 2, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("temperature", "expected"), [(1e-45, {1}), (1e-6, {1}), (1e300, {1, 2})])
def test_extreme_temperatures(temperature, expected):
    sampler = Sampler(Sampling(temperature=temperature, seed=-5), [0])
    logits = np.float32([-np.inf, 30, 29, np.finfo(np.float32).min])
    assert {sampler.sample(logits) for _ in range(50)} == expected


@pytest.mark.parametrize("logits", [[1, np.nan], [np.inf, 0], [-np.inf, -np.inf]])
def test_logits_that_are_not_finite_are_an_error(logits):
    with pytest.raises(BitlatheError, match="the model's logits are"):
        Sampler(Sampling(), [0]).sample(np.float32(logits))


def test_the_models_own_settings_fill_in_what_was_not_asked():
    config = tf.GenerationConfig(do_sample=True, temperature=0.7, top_k=20, repetition_penalty=1.1)
    sampling = Sampling.for_model(config, temperature=0, top_k=None)
    assert sampling == Sampling(temperature=0, top_k=20, repetition_penalty=1.1)


def test_a_models_top_k_of_minus_one_keeps_every_token():
    assert Sampling.for_model(tf.GenerationConfig(do_sample=True, top_k=-1)).top_k == 0
