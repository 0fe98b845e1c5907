"""A write to a quantized weight takes effect or raises."""

import pytest
import torch
from models.zoo import IDS, is_quantized, llama, logits, quantized_net, quantized_with_twin
from torch import nn
from weights.oracle import error, values

import bitlathe
from bitlathe.nn import Linear

NEW = torch.linspace(-1, 1, 7 * 40).view(7, 40)


def add_to_data(layer):
    layer.weight.data += NEW


def add_to_alias(layer):
    alias = layer.weight.detach()
    alias += NEW
    alias *= 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        add_to_data,
        add_to_alias,
        lambda layer: setattr(layer.weight, "data", NEW.clone()),
        lambda layer: setattr(layer, "weight", nn.Parameter(NEW)),
        lambda layer: layer.weight.copy_(NEW),
        lambda layer: layer.weight.data.mul_(3),
        lambda layer: layer.weight.T.add_(NEW.T),
        lambda layer: layer.weight.data.__setitem__((2, slice(5)), 9.0),
        lambda layer: nn.init.constant_(layer.weight, 0.5),
        lambda layer: nn.init.eye_(layer.weight),
        lambda layer: torch.add(NEW, NEW, out=layer.weight),
        lambda layer: torch._foreach_add_([layer.weight], 1),
        lambda layer: torch.ops.aten.add_.Tensor(layer.weight, NEW),
    ],
)
def test_a_write_takes_effect(mode, write):
    layer, twin = quantized_with_twin(nn.Linear(40, 7))
    with mode():
        write(layer)
    with torch.no_grad():
        write(twin)
    x = torch.randn(3, 40)
    assert error(layer(x), twin(x)) < 1e-5
    assert type(layer.weight) is nn.Parameter
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[0].zero_(),
        lambda w: w.data[1:3].mul_(2),
        lambda w: w.view(-1).__setitem__(0, 1.0),
        lambda w: w[:2].T.detach()[0].fill_(1),
        lambda w: w[0].data.zero_(),
        lambda w: w.chunk(2)[0].zero_(),
        lambda w: next(iter(w)).zero_(),
        lambda w: w[0].copy_(w[1]),
        lambda w: w[:].copy_(w),
        lambda w: torch.neg(NEW[0], out=w[0]),
        lambda w: w.flatten().zero_(),
        lambda w: w.data.ravel().zero_(),
        lambda w: torch.reshape(w, (40, 7)).zero_(),
        lambda w: w.unflatten(1, (4, 10)).zero_(),
        lambda w: w.view_as(NEW.flatten()).zero_(),
        lambda w: w.reshape_as(NEW.flatten()).zero_(),
        lambda w: w.expand_as(NEW[None]).zero_(),
        lambda w: w.numpy().fill(0),
        lambda w: w[0].numpy().fill(0),
    ],
)
def test_a_write_through_a_slice_raises(mode, write):
    layer = Linear(40, 7)
    before = values(layer.weight)
    with mode(), pytest.raises((RuntimeError, ValueError), match=r"quantized weight|read-only"):
        write(layer.weight)
    assert torch.equal(values(layer.weight), before)


def test_a_write_to_a_copy_leaves_the_weight_alone():
    layer = Linear(40, 7)
    before = values(layer.weight)
    for duplicate in (layer.weight.clone(), layer.weight.half(), layer.weight.T.contiguous()):
        assert not duplicate.zero_().any()
    assert torch.equal(values(layer.weight), before)


def test_data_can_be_put_back():
    layer = Linear(40, 7)
    other, old = Linear(40, 7, bits=2), layer.weight.data
    layer.weight.data = other.weight.data
    assert torch.equal(values(layer.weight), values(other.weight))
    with pytest.raises(RuntimeError, match="has since changed"):
        old.zero_()
    layer.weight.data = old
    assert torch.equal(values(layer.weight), values(old))


def test_a_float_tensor_cannot_take_a_quantized_weights_storage():
    plain = nn.Linear(40, 7)
    before = plain.weight.clone()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.weight.data = Linear(40, 7).weight.data
    assert torch.equal(plain.weight, before)


def test_a_write_reaches_tied_layers():
    net = quantized_net()
    net.embed.weight.data[3] = 1.0
    assert net.head.weight is net.embed.weight
    assert torch.equal(net.head(torch.ones(40))[3], torch.tensor(40.0))


def test_a_weight_that_asks_for_gradients_is_trained_in_float():
    layer, twin = quantized_with_twin(nn.Linear(40, 7))
    x = torch.randn(3, 40)
    for module in (layer.requires_grad_(), twin):
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            module(x).square().sum().backward()
            optimizer.step()
    assert error(layer.weight, twin.weight) < 1e-4


@pytest.mark.parametrize("tied", [True, False])
def test_resize_token_embeddings(tied):
    model = llama(tie_word_embeddings=tied).eval()
    model, twin = quantized_with_twin(model)
    model.resize_token_embeddings(100)
    assert logits(model).shape == (*IDS.shape, 100)
    assert error(logits(model)[..., :96], logits(twin)) < 1e-5
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert is_quantized(model.model.layers[0].mlp.up_proj.weight)


def test_dlpack_is_refused_since_there_are_no_floats_to_share():
    weight = Linear(40, 7).weight
    for tensor in (weight, weight.detach()):
        with pytest.raises(BufferError, match="dequantize"):
            torch.from_dlpack(tensor)


@pytest.mark.parametrize("settings", [{}, {"scale_bits": 8}, {"gguf_type": "Q6_K"}])
def test_a_power_of_two_keeps_a_weight_quantized(settings):
    bitlathe.quantize(layer := torch.nn.Linear(256, 8), **settings)
    weight, before = layer.weight, layer.weight.dequantize()
    weight.div_(2**12)  # float16 cannot hold such scales
    assert torch.equal(weight.quantized.dequantize(), before / 2**12)
    weight.mul_(2**13)
    assert torch.equal(layer.weight.quantized.dequantize(), before * 2)
