import numpy as np
import pytest
import torch
from weights.oracle import values

import bitlathe
from bitlathe import quantize_weight


@pytest.fixture(autouse=True, params=["cpu", "reference"])
def backend(request):
    with bitlathe.use(request.param):
        yield


def squared_errors(groups, scales, offsets, bits):
    codes = np.clip(np.rint((groups - offsets) / scales), 0, 2**bits - 1)
    return ((codes * scales + offsets - groups) ** 2).sum(-1)


def errors_of(tensor, bits, size):
    found = values(quantize_weight(tensor, bits=bits, group_size=size))
    return (found - tensor.double()).square().view(-1, size).sum(-1).numpy()


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("size", [16, 64, 1024])
def test_no_group_is_worse_than_with_min_max_and_most_are_better(bits, size):
    # These are too small for float16 scales, so min-max rounding has just one answer.
    tensor = torch.randn(64, 1024) * torch.randn(1024).mul(0.3).exp() * 1e-9
    groups = tensor.double().view(-1, size).numpy()
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    plain = squared_errors(groups, (high - low) / (2**bits - 1), low, bits)
    found = errors_of(tensor, bits, size)
    assert (found <= plain * 1.001).all()
    assert (found < plain * 0.999).mean() > 0.5


@pytest.mark.parametrize("bits", range(1, 9))
def test_the_stored_grids_are_close_to_the_best_of_a_thousand(bits):
    tensor, top = torch.randn(64, 64) * 0.02, 2**bits - 1
    groups = tensor.double().numpy()
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    trims = np.linspace(-0.5, min(1.5, 0.45 * top), 32)[:, None, None] * (high - low) / top
    bottoms, tops = (low + trims)[:, None], (high - trims)[None]
    best = squared_errors(groups, (tops - bottoms) / top, bottoms, bits).min((0, 1))
    assert errors_of(tensor, bits, 64).sum() < best.sum() * (1.04 if bits < 4 else 1.2)


@pytest.mark.parametrize("bits", range(1, 9))
def test_values_that_lie_on_a_grid_are_kept(bits):
    codes = torch.randint(2**bits, (8, 64))
    codes[:, 0], codes[:, 1] = 0, 2**bits - 1
    tensor = codes / 64 - 0.25
    assert not errors_of(tensor, bits, 64).any()


def test_an_unusual_column_is_kept_better():
    tensor = torch.randn(512, 64)
    tensor[:, 7] *= 0.05
    errors = (values(quantize_weight(tensor)) - tensor).square().mean(0)
    assert errors[7] < 0.7 * errors.median()


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("size", [16, 64, 2048])
def test_each_backend_searches_as_well_as_the_reference(bits, size):
    tensor = torch.randn(33, 2048) * torch.randn(2048).mul(0.5).exp()
    found = errors_of(tensor, bits, size)
    with bitlathe.use("reference"):
        expected = errors_of(tensor, bits, size)
    assert np.isclose(found, expected, rtol=1e-3).mean() > 0.8
    assert found.sum() == pytest.approx(expected.sum(), rel=5e-3)
