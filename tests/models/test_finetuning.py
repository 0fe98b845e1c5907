import peft
import pytest
import torch
from models.zoo import IDS, build, is_quantized, logits, quantized_with_twin
from torch import nn
from weights.oracle import error

import bitlathe

TARGETS = {"llama": ["q_proj", "down_proj"], "gpt2": ["c_attn", "c_proj"], "mixtral": ["v_proj"]}


def with_lora(model, name, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=4, lora_alpha=32, target_modules=TARGETS[name], fan_in_fan_out=name == "gpt2", **options
    )
    return peft.get_peft_model(model, config).eval()


def train(model, steps):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize("rows", [1, 512])
def test_an_adapter_before_a_frozen_layer(rows):
    frozen, twin = quantized_with_twin(nn.Linear(96, 512), exact=False)
    adapter = nn.Sequential(nn.Linear(96, 4), nn.Linear(4, 96))
    x, grad = torch.randn(rows, 96, requires_grad=True), torch.randn(rows, 512)
    found, expected = (
        torch.autograd.grad(layer(adapter(x)), (x, adapter[0].weight, layer.bias), grad)
        for layer in (frozen, twin)
    )
    assert max(map(error, found, expected)) < 1e-5


@pytest.mark.parametrize("name", TARGETS)
def test_lora_gradients_match_with_no_float_weight_kept(name):
    model, twin = quantized_with_twin(build(name))
    model, twin = (with_lora(m, name, init_lora_weights=False) for m in (model, twin))
    shapes, saved = {p.shape for p in model.parameters() if is_quantized(p)}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = model(IDS, labels=IDS).loss
    floats = [t for t in saved if t.is_floating_point() and t.ndim > 1 and not is_quantized(t)]
    assert not [t for t in floats if t.shape in shapes or t.mT.shape in shapes]
    loss.backward()
    twin(IDS, labels=IDS).loss.backward()
    trained = [(key, p) for key, p in model.named_parameters() if p.requires_grad]
    assert max(error(p.grad, twin.get_parameter(key).grad) for key, p in trained) < 1e-4


@pytest.mark.parametrize(("name", "safe"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_train_save_and_merge(tmp_path, name, safe):
    base = build(name)
    bitlathe.quantize(base, exact=True)
    bitlathe.save(base, tmp_path / "base")
    model = with_lora(base, name)
    losses = train(model, 15)
    assert losses[-1] < losses[0] - 0.2
    expected = logits(model)

    model.save_pretrained(tmp_path / "adapter")
    fresh = bitlathe.load(tmp_path / "base", exact=True)
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(fresh, tmp_path / "adapter")), expected
    )

    merged = model.merge_and_unload(safe_merge=safe)
    assert error(logits(merged), expected) < 1e-5
    for key, module in merged.named_modules():
        if hasattr(module, "bits"):
            assert is_quantized(module.weight) != key.endswith(tuple(TARGETS[name]))
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(bitlathe.load(tmp_path / "merged", exact=True)), logits(merged))


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": "pissa"}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_variants_that_read_or_write_the_weight(options):
    model, twin = quantized_with_twin(build("llama"))
    found, expected = (train(with_lora(m, "llama", **options), 3) for m in (model, twin))
    assert found == pytest.approx(expected, rel=1e-3)


def test_gradient_checkpointing_and_kbit_preparation():
    model = build("llama").bfloat16()
    bitlathe.quantize(model)
    model = peft.prepare_model_for_kbit_training(model)
    model.gradient_checkpointing_enable()
    assert is_quantized(model.lm_head.weight)
    losses = train(with_lora(model, "llama").train(), 5)
    assert losses[-1] < losses[0]


def test_quantizing_leaves_an_adapter_trainable():
    model = with_lora(build("llama"), "llama")
    report = bitlathe.quantize(model)
    assert set(report.skipped.values()) == {"it is part of an adapter"}
    losses = train(model, 5)
    assert losses[-1] < losses[0]
