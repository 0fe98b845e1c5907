"""Models with no native step give, through the scheduler, what transformers gives for each."""

import pytest
import torch
import transformers as tf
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
