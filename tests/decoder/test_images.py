"""The text inside a class that also takes images runs natively, and images still work."""

import copy

import pytest
import torch
import transformers as tf
from decoder.twins import FAMILIES, SIZES, assert_same_generation, enliven, prompt
from engine.driving import ask, error_from_twin, text
from models.zoo import quantized_with_twin

import bitlathe
from bitlathe._engine.scheduler import Scheduler
from bitlathe._families import registry

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
QWEN_EYES = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
QWEN_EYES |= {"patch_size": 2, "out_hidden_size": 64}
AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [3, 3, 2]}, "head_dim": 16}
QWEN_TOKENS = {"image_token_id": 99, "video_token_id": 98, "vision_start_token_id": 97}
DEEP_EYES = QWEN_EYES | {"deepstack_visual_indexes": [0]}
GEMMA_EYES = SMALL | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}

# By the wrapper's model type: the settings of its text, of its eyes, and its own.
WRAPPERS = {
    "llava": (FAMILIES["Llama"], SMALL, {"image_token_index": 99}),
    "idefics3": (FAMILIES["Llama"], SMALL, {"image_token_id": 99, "pad_token_id": 1}),
    "smolvlm": (FAMILIES["Llama"], SMALL, {"image_token_id": 99, "pad_token_id": 1}),
    "mistral3": (FAMILIES["Ministral3"] | {"model_type": "ministral3"}, SMALL, {}),
    "qwen2_vl": (AXES, QWEN_EYES | {"embed_dim": 32, "hidden_size": 64}, QWEN_TOKENS),
    "qwen2_5_vl": (AXES, QWEN_EYES, QWEN_TOKENS),
    "qwen3_vl": (AXES, DEEP_EYES, QWEN_TOKENS),
    "qwen3_vl_moe": (FAMILIES["Qwen3Moe"] | AXES, DEEP_EYES, QWEN_TOKENS),
    "qwen3_5": (FAMILIES["Qwen3_5"], QWEN_EYES, QWEN_TOKENS),
    "qwen3_5_moe": (FAMILIES["Qwen3_5Moe"], QWEN_EYES, QWEN_TOKENS),
    "gemma3": (FAMILIES["Gemma3"], SMALL, {"mm_tokens_per_image": 4, "image_token_index": 99}),
    "gemma4": (FAMILIES["Gemma4"], GEMMA_EYES, {"image_token_id": 99}),
    "gemma4_unified": (FAMILIES["Gemma4Unified"], None, {"image_token_id": 99}),
    "lfm2_vl": (FAMILIES["Lfm2"], SMALL, {"image_token_id": 99, "projector_hidden_size": 32}),
}


def wrapped(name):
    words, eyes, own = copy.deepcopy(WRAPPERS[name])
    config = tf.AutoConfig.for_model(name, text_config=SIZES | words, vision_config=eyes, **own)
    model = enliven(tf.AutoModelForImageTextToText.from_config(config).eval())
    return quantized_with_twin(model, group_size=32)


def test_every_wrapper_is_listed_here():
    folders = {it.split(".")[0] for family in registry.FAMILIES for it in family.wrappers}
    assert folders == set(WRAPPERS)


@pytest.mark.parametrize("name", WRAPPERS)
def test_text_runs_natively(name, layer_calls):
    model, twin = wrapped(name)
    assert "decoder" in bitlathe.explain(model).kernel, bitlathe.explain(model)
    scheduler = Scheduler(model)
    layer_calls.clear()
    assert error_from_twin(ask(scheduler, text(60), 10), twin) < 1e-4
    assert_same_generation(model, twin, prompt(tokens=30), 6)
    mask = torch.arange(30) >= torch.tensor([[0], [7]])
    assert_same_generation(model, twin, prompt(2, 30), 6, attention_mask=mask.long())
    assert not layer_calls


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "gemma3", "llava"])
def test_an_answer_about_an_image_is_the_twins(name, layer_calls):
    model, twin = wrapped(name)
    ids = torch.tensor([[5, 97, 99, 99, 99, 99, 6, 7]])
    inputs = {"pixel_values": torch.randn(1, 3, 8, 8)}
    if name.startswith("qwen"):
        inputs = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        inputs["mm_token_type_ids"] = (ids == 99).int()
    elif name == "gemma3":
        inputs["token_type_ids"] = (ids == 99).int()
    bitlathe.explain(model)
    counts = []
    for tokens in (1, 8):
        layer_calls.clear()
        assert_same_generation(model, twin, ids, tokens, **inputs)
        counts.append(len(layer_calls))
    assert counts[0] >= counts[1], "the steps after the image do not run natively"
