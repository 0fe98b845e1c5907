"""Models with no native step give, through the scheduler, what transformers gives for each."""

import copy

import pytest
import torch
import transformers as tf
from decoder import twins
from engine.driving import add, ask, drain, text
from models.zoo import TEXT, build
from text.chat_model import greedy_tokens

from bitlathe._engine.scheduler import Scheduler

LIVELY = TEXT | {"initializer_range": 0.2}
OTHERS = {
    "t5": lambda: build("t5"),
    "gpt2": lambda: build("gpt2"),
    "llava": lambda: build("llava"),
    "falcon": lambda: build("falcon"),
    "sliding": lambda: tf.MistralForCausalLM(tf.MistralConfig(**LIVELY, sliding_window=8)),
    "mamba": lambda: tf.MambaForCausalLM(tf.MambaConfig(**LIVELY)),
    "rwkv": lambda: tf.RwkvForCausalLM(tf.RwkvConfig(**LIVELY)),
    "hybrid": lambda: tf.Lfm2ForCausalLM(tf.Lfm2Config(**LIVELY, full_attn_idxs=[1])),
}


@pytest.mark.parametrize("name", OTHERS)
def test_several_turns_and_neighbours(name):
    torch.manual_seed(0)
    model = OTHERS[name]().eval()
    model.generation_config.eos_token_id = None
    if model.config.is_encoder_decoder:
        model.generation_config.decoder_start_token_id = 0
    scheduler, prompt = Scheduler(model), list(range(20, 90))
    first = ask(scheduler, prompt)
    later = [add(scheduler, it) for it in ([*prompt, *first.tokens, 50], [*prompt, 52], [9, 10])]
    drain(scheduler)
    for sequence in (first, *later):
        assert sequence.errors == []
        assert sequence.tokens == greedy_tokens(model, sequence.request.prompt, 6)


@pytest.mark.parametrize("name", ["mamba", "rwkv", "hybrid"])
def test_each_token_is_read_once_whatever_the_generation_config_says(name):
    model, lengths = OTHERS[name]().eval(), []
    model.generation_config.update(stop_strings=["a"], penalty_alpha=0.5, top_k=4)
    model.get_input_embeddings().register_forward_hook(lambda *it: lengths.append(it[2].shape[1]))
    ask(Scheduler(model), text(40), 4)
    assert lengths == [40, 1, 1, 1]


DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "rope"),
    [("Llama", DYNAMIC), ("Gemma3", twins.GEMMA_ROPE | {"full_attention": DYNAMIC})],
)
def test_a_dynamic_ropes_frequencies_belong_to_the_sequence(family, rope):
    model = twins.build(family, max_position_embeddings=32, rope_parameters=rope)
    expected = twins.generate(copy.deepcopy(model), torch.tensor([text(40)]), 6).logits
    scheduler = Scheduler(model)
    _, sequence = add(scheduler, text(200, 1)), add(scheduler, text(40))
    drain(scheduler)
    assert twins.error(torch.from_numpy(sequence.logits), torch.cat(expected)) < 1e-4


def test_a_float_model_reuses_its_prefix_and_keeps_to_its_budget():
    scheduler = Scheduler(build("llama"), cache_size=200_000)
    for seed in range(6):
        ask(scheduler, text(100, seed))
        assert scheduler.stats().cache_used_bytes <= 200_000
    assert [ask(scheduler, text(100, seed)).cached_tokens for seed in (5, 0)] == [99, 0]


def test_a_token_that_the_model_lacks_fails_only_its_sequence():
    scheduler = Scheduler(build("gpt2"))
    bad, good = add(scheduler, [9999]), add(scheduler, [5])
    drain(scheduler)
    assert ([type(it) for it in bad.errors], len(good.tokens)) == ([IndexError], 6)


@pytest.mark.parametrize("settings", [{"cache_bits": 8}, {"draft": build("llama")}])
def test_settings_that_need_a_native_step_say_so(settings):
    with pytest.raises(ValueError, match=r"needs a model with a native step.*GPT2"):
        Scheduler(build("gpt2"), **settings)
