"""Whatever is done to a model after its first step has the effect that it has on the twin."""

import copy
import gc
import weakref
from functools import partial

import peft
import pytest
import torch
import transformers as tf
from decoder.twins import assert_same_generation, assert_same_logits, build, error, pair, prompt
from models.zoo import quantized_with_twin
from torch import nn
from transformers.models.llama import modeling_llama

import bitlathe


def layer(model):
    return model.model.layers[1]


def why(model):
    return bitlathe.explain(model).declined.get("decoder", "")


class Doubled(modeling_llama.LlamaMLP):
    def forward(self, x):
        return 2 * super().forward(x)


def hook_after_clearing(model):
    mlp = layer(model).mlp
    mlp._forward_hooks = type(mlp._forward_hooks)()
    mlp.register_forward_hook(lambda module, inputs, output: -output)


def replace_linear(model):
    torch.manual_seed(3)
    layer(model).self_attn.v_proj = nn.Linear(64, 32)


def transpose_data(model):
    weight = layer(model).self_attn.o_proj.weight
    weight.data = weight.data.clone().T


def load_other_norm(model):
    model.load_state_dict({"model.norm.weight": torch.arange(64.0)}, strict=False, assign=True)


def parametrize(model):
    nn.utils.parametrize.register_parametrization(model.model.norm, "weight", nn.Tanh())


# Each change, and a part of the reason why the decoder then stands aside, if it does.
CHANGES = {
    "hook": (
        lambda m: layer(m).mlp.up_proj.register_forward_hook(lambda *args: args[2] * 3),
        "layers.1.mlp.up_proj has a hook",
    ),
    "pre-hook": (
        lambda m: layer(m).register_forward_pre_hook(lambda _, args: (args[0] + 1, *args[1:])),
        "layers.1 has a hook",
    ),
    "hook after clearing": (hook_after_clearing, "mlp has a hook"),
    "hook on the embeddings": (
        lambda m: m.model.embed_tokens.register_forward_hook(lambda *args: -args[2]),
        "",
    ),
    "own forward": (lambda m: setattr(layer(m).mlp, "forward", torch.sin), "forward of its own"),
    "subclass": (lambda m: setattr(layer(m).mlp, "__class__", Doubled), "Doubled"),
    "activation": (lambda m: setattr(layer(m).mlp, "act_fn", nn.ReLU()), "ReLU"),
    "norm written": (lambda m: layer(m).input_layernorm.weight.data.mul_(2), ""),
    "norm's data": (lambda m: setattr(m.model.norm.weight, "data", torch.arange(64.0)), ""),
    "norm assigned": (load_other_norm, ""),
    "norm parametrized": (parametrize, "ParametrizedLlamaRMSNorm"),
    "epsilon": (lambda m: setattr(layer(m).input_layernorm, "variance_epsilon", 1.0), ""),
    "weight written": (lambda m: layer(m).mlp.down_proj.weight.mul_(2), ""),
    "weight transposed": (transpose_data, "has a transposed weight"),
    "bias removed": (lambda m: setattr(layer(m).self_attn.v_proj, "bias", None), ""),
    "linear replaced": (replace_linear, ""),
    "layer removed": (lambda m: m.model.layers.pop(1), ""),
    "layers swapped": (lambda m: m.model.layers.insert(0, m.model.layers.pop(1)), "uses layer 1"),
    "fewer layers": (lambda m: setattr(m.config, "num_hidden_layers", 1), ""),
    "scaling": (lambda m: setattr(layer(m).self_attn, "scaling", 1.0), ""),
    "frequencies": (lambda m: m.model.rotary_emb.inv_freq.mul_(3), ""),
    "not causal": (lambda m: setattr(m.config, "is_causal", False), "not causal"),
    "float64": (lambda m: layer(m.double()).mlp.up_proj.bias.add_(1), "float64"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name):
    change, reason = CHANGES[name]
    model, twin = pair()
    with torch.no_grad():
        before = model(prompt()).logits
        change(model), change(twin)
        assert error(twin(prompt()).logits, before) > 1e-3
    assert_same_logits(model, twin)
    assert reason in why(model)
    assert reason or not why(model)


def test_the_decoder_returns_when_a_hook_is_removed():
    model, _ = pair()
    with layer(model).register_forward_hook(lambda *_: None):
        assert "has a hook" in why(model)
    assert not why(model)


def test_a_hook_on_all_modules_sees_them_all():
    (model, twin), seen = pair(), []
    assert_same_logits(model, twin)
    with nn.modules.module.register_module_forward_hook(lambda it, *_: seen.append(it)):
        assert_same_logits(model, twin)
    assert layer(model).mlp in seen


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
        (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x),
        (modeling_llama.LlamaDecoderLayer, "forward", lambda self, x, **_: x),
        (nn.functional, "silu", lambda x, inplace=False: x.tanh()),
        (nn.functional, "scaled_dot_product_attention", lambda queries, *_, **__: queries),
        (tf.DynamicCache, "update", lambda self, keys, values, *_, **__: (keys, -values)),
    ],
)
def test_a_patch_of_transformers_takes_effect(monkeypatch, owner, name, patch):
    model, twin = pair()
    assert_same_logits(model, twin)
    monkeypatch.setattr(owner, name, patch)
    assert_same_logits(model, twin)
    assert "patched" in why(model)


def test_a_registered_mask_takes_effect(monkeypatch):
    def sees_all(batch_size, q_length, kv_length, **_):
        return torch.ones(batch_size, 1, q_length, kv_length, dtype=torch.bool)

    model, twin = pair()
    assert_same_logits(model, twin)
    monkeypatch.setitem(tf.AttentionMaskInterface._global_mapping, "sdpa", sees_all)
    assert_same_logits(model, twin)
    assert "sdpa has been replaced" in why(model)


def test_a_method_that_is_set_on_one_module_takes_effect():
    model, twin = pair("Gemma3")
    assert_same_logits(model, twin)
    for it in (model, twin):
        it.model.norm._norm = torch.tanh
    assert_same_logits(model, twin)
    assert "_norm of its own" in why(model)


def test_the_trial_step_catches_code_that_computes_something_else(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", torch.nn.functional.relu)
    model, twin = pair(initializer_range=0.3)
    assert "a trial step differs" in why(model)
    assert_same_logits(model, twin)


def test_the_trial_step_allows_for_the_drift_of_a_deep_model():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 40}
    model = pair(exact=False, initializer_range=0.15, **sizes)[0]
    assert bitlathe.explain(model).backend == "cpu"


def test_weights_that_move_to_shared_memory_are_followed():
    model, twin = pair()
    assert_same_logits(model, twin)
    for part in layer(model).mlp.up_proj.weight.quantized._matrix.parts:
        part.share_memory_()
    litter = [torch.full((size,), 7, dtype=torch.uint8) for size in range(1024, 8192, 64)]
    assert_same_logits(model, twin)
    del litter


@pytest.mark.parametrize(
    "inputs",
    [
        {"attention_mask": torch.ones(1, 1, 9, 9, dtype=torch.bool)},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), "use_cache": False},
        {"is_causal": False},
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_arguments_that_change_what_a_token_sees(inputs):
    assert_same_logits(*pair(), input_ids=prompt(), **inputs)


def test_hidden_states_are_given_and_the_decoder_returns():
    model, twin = pair()
    with torch.no_grad():
        ours, theirs = (it(prompt(), output_hidden_states=True) for it in (model, twin))
    assert error(torch.stack(ours.hidden_states), torch.stack(theirs.hidden_states)) < 1e-4
    assert not why(model)


def test_gradients_flow():
    model, twin = pair()
    assert_same_logits(model, twin)
    for it in (model, twin):
        it(prompt(), labels=prompt()).loss.backward()
    assert error(*(layer(it).input_layernorm.weight.grad for it in (model, twin))) < 1e-4


def test_a_static_cache_is_filled():
    assert_same_generation(*pair(), prompt(), cache_implementation="static")


def test_a_hook_that_comes_in_the_middle_of_an_answer():
    def answer(model):
        def process(ids, scores):
            if ids.shape[1] == 12:
                CHANGES["hook"][0](model)
            return scores

        return model.generate(prompt(), max_new_tokens=20, logits_processor=[process])

    assert torch.equal(*map(answer, pair()))


def test_the_switch(monkeypatch, layer_calls):
    model, twin = pair()
    monkeypatch.setenv("BITLATHE_DECODER", "0")
    assert_same_logits(model, twin)
    assert len(layer_calls) == 14
    assert why(model) == "BITLATHE_DECODER is 0"


def test_a_chosen_backend_runs_the_layers(layer_calls):
    model, twin = pair()
    assert_same_logits(model, twin)
    layer_calls.clear()
    with bitlathe.use("reference"):
        assert_same_logits(model, twin)
    assert len(layer_calls) == 14


def test_a_model_is_freed_without_the_garbage_collector():
    model, twin = pair()
    assert_same_logits(model, twin)
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(layer(model).mlp.up_proj.weight.quantized._matrix)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_dequantizing_restores_the_classes():
    model, twin = pair()
    assert_same_logits(model, twin)
    bitlathe.dequantize(model)
    assert list(map(type, model.modules())) == list(map(type, twin.modules()))


def adapted(family="Llama", **options):
    def adapt(model):
        config = partial(peft.LoraConfig, target_modules="all-linear", init_lora_weights=False)
        torch.manual_seed(2)
        model = peft.get_peft_model(model, config(r=4, lora_dropout=0.5, **options))
        model.add_adapter("second", config(r=8, lora_alpha=3))
        return model.eval()

    return map(adapt, pair(family))


@pytest.mark.parametrize("family", ["Llama", "Phi3", "Gemma3", "Gemma4", "Qwen3_5", "Lfm2"])
def test_adapters_stay_on_the_decoder(family, layer_calls):
    model, twin = adapted(family)
    for names in (["default"], ["second"], ["default", "second"]):
        for it in (model, twin):
            it.base_model.set_adapter(names)
        assert not why(model)
        layer_calls.clear()
        assert_same_generation(model, twin, prompt(), 4)
        assert not layer_calls


def test_adapters_may_be_scaled_disabled_and_merged():
    model, twin = adapted()
    assert_same_logits(model, twin)
    for it in (model, twin):
        layer(it.base_model.model).mlp.up_proj.scale_layer(3)
    assert_same_logits(model, twin)
    with model.disable_adapter(), twin.disable_adapter():
        assert_same_logits(model, twin)
    model.merge_adapter(), twin.merge_adapter()
    assert_same_logits(model, twin)


def test_adapters_that_the_decoder_lacks():
    model, twin = adapted(use_dora=True)
    assert "DoRA" in why(model)
    assert_same_logits(model, twin)
    model, twin = adapted()
    assert_same_logits(model, twin, input_ids=prompt(2), adapter_names=["second", "__base__"])
    assert "model.eval()" in why(model.train())


OTHERS = {
    "Olmo2": {},
    "Olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("family", OTHERS)
def test_another_family_gets_fused_pieces(family, layer_calls):
    model, twin = quantized_with_twin(build(family, **OTHERS[family]), group_size=32)
    explanation = bitlathe.explain(model)
    assert "not one of its families" in explanation.declined["decoder"]
    assert f"fused {type(layer(model).mlp).__name__}" in explanation.kernel
    layer_calls.clear()
    assert_same_generation(model, twin, prompt(), 4)
    assert 96 not in layer_calls
    assert_same_logits(copy.deepcopy(model), twin)


def test_a_piece_heeds_a_hook():
    model, twin = quantized_with_twin(build("Olmo2"), group_size=32)
    assert_same_logits(model, twin)
    CHANGES["hook"][0](model), CHANGES["hook"][0](twin)
    assert_same_logits(model, twin)
    assert "up_proj has a hook" in bitlathe.explain(model).declined["Olmo2MLP"]


def test_a_piece_gives_up_its_routing():
    pair = quantized_with_twin(build("Olmoe", **OTHERS["Olmoe"]), group_size=32)
    with torch.no_grad():
        ours, theirs = (it(prompt(), output_router_logits=True).router_logits for it in pair)
    assert error(torch.stack(ours), torch.stack(theirs)) < 1e-4


def test_odd_values_in_a_config_do_not_make_it_plan_again(layer_calls):
    model, twin = pair()
    for _ in range(2):
        model.config.extras = [torch.ones(3), object()]
        assert not why(model)
    layer_calls.clear()
    assert_same_logits(model, twin)
    assert not layer_calls


def test_a_float_model_is_explained():
    assert "not quantized" in why(tf.LlamaForCausalLM(build("Llama").config))
