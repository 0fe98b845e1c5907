"""Generation through a captured graph, against a float model that reads all the tokens at once."""

import copy
import warnings

import pytest
import torch
from cuda.stand_in.machine import DEVICE
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import bitlathe
from bitlathe._base.capture import capture
from bitlathe._engine import graphs

TOKENS = torch.randint(64, (40,), generator=torch.Generator().manual_seed(0)).tolist()

pytestmark = pytest.mark.usefixtures("registered")


def float_model(family="llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "vocab_size": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(family, **sizes | counts | settings, initializer_range=0.15)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False).to(DEVICE)


def count_forwards(model):
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    return calls


def advance(model, cache, tokens):
    row = graphs.step(model, cache, tokens)
    ids = torch.tensor([tokens], device=DEVICE)
    return graphs.logits_of(model, ids, cache)[0] if row is None else row[None]


def check_steps(model, cache, end, tokens=TOKENS, oracle=None):
    """One token at a time, from the cache's length to `end`."""
    start = cache.get_seq_length()
    got = torch.cat([advance(model, cache, [token]) for token in tokens[start:end]])
    ids = torch.tensor([tokens[:end]], device=DEVICE)
    expected = (oracle or model).forward(ids, use_cache=False).logits[0, start:]
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)


def after_prompt(model, length=5):
    cache = DynamicCache(config=model.config)
    advance(model, cache, TOKENS[:length])
    return cache


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 7}),
        (
            "gemma3_text",
            {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("gpt2", {"n_inner": 64}),
    ],
)
def test_steps_run_no_python_of_the_model_until_the_cache_is_full(family, settings, monkeypatch):
    monkeypatch.setattr(graphs, "LEAST_CAPACITY", 1)
    model = float_model(family, **settings)
    cache = after_prompt(model)
    check_steps(model, cache, 6)
    calls = count_forwards(model)
    check_steps(model, cache, 32)
    assert not calls
    check_steps(model, cache, 40)
    assert len(calls) == 3  # the eager step, a rehearsal and the capture


def test_quantized_experts_are_routed_inside_the_graph():
    model = float_model("mixtral", num_hidden_layers=1, num_local_experts=5, num_experts_per_tok=2)
    bitlathe.quantize(model, bits=4, exact=True)
    twin = copy.deepcopy(model)
    bitlathe.dequantize(twin)
    cache = after_prompt(model)
    check_steps(model, cache, 6, oracle=twin)
    calls = count_forwards(model)
    check_steps(model, cache, 12, oracle=twin)
    assert not calls


def test_the_cache_can_be_copied_cropped_and_given_a_prompt():
    model = float_model()
    cache = after_prompt(model)
    check_steps(model, cache, 12)
    other, other_tokens = copy.deepcopy(cache), TOKENS[:9] + TOKENS[::-1]
    other.crop(-3)
    check_steps(model, other, 14, other_tokens)
    check_steps(model, cache, 14)
    cache.crop(-5)
    check_steps(model, cache, 11, other_tokens)
    advance(model, cache, other_tokens[11:20])
    check_steps(model, cache, 23, other_tokens)


def reads_on_the_host(model):
    model.lm_head.register_forward_hook(lambda module, x, y: y * (y.sum().item() != 0))


def counts_on_the_host(model):
    """A graph would keep the factor that it was captured with."""
    signs = iter([1, 1, -1, -1, *[1] * 100])
    model.lm_head.register_forward_hook(lambda module, x, y: y * next(signs))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(reads_on_the_host, "synchronizing"), (counts_on_the_host, "differ from the eager step's")],
)
def test_a_model_that_no_graph_can_hold_says_why_once_and_runs(spoil, reason):
    model = float_model()
    spoil(model)
    cache = after_prompt(model)
    with pytest.warns(bitlathe.FallbackWarning, match=f"without a graph.*{reason}"):
        check_steps(model, cache, 8)
    check_steps(model, after_prompt(model), 8)


def test_a_lack_of_memory_costs_only_that_sequence_its_graph(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("no room")

    model = float_model()
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bitlathe.FallbackWarning)
        patch.setattr(graphs, "capture", no_room)
        check_steps(model, after_prompt(model), 8)
    assert sum("no room" in str(warning.message) for warning in caught) == 1
    cache = after_prompt(model)
    check_steps(model, cache, 6)
    calls = count_forwards(model)
    check_steps(model, cache, 8)
    assert not calls


def test_a_capture_itself_has_no_effect_and_a_replay_reads_new_inputs():
    x, total = torch.ones(3, device=DEVICE), torch.zeros(3, device=DEVICE)
    replay, result = capture(x.device, lambda: total.add_(x) * 2)
    assert total.tolist() == [1, 1, 1]  # from the rehearsal
    x.fill_(5)
    replay()
    assert result.tolist() == [12, 12, 12]
