"""Each family comes back from its files with the same outputs. `--full` takes every family."""

import pytest
import torch
from models.families import CLASSES, QUICK, outputs, tiny
from models.zoo import is_quantized

import bitlathe


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", CLASSES if metafunc.config.getoption("--full") else QUICK)


@pytest.mark.filterwarnings("error:.*(no place for|bitlathe)")
def test_quantize_save_and_load(tmp_path, name):
    model = tiny(name)
    floats = outputs(model)
    bitlathe.quantize(model, bits=8, group_size=16, exact=True)
    assert (count := sum(map(is_quantized, model.parameters())))
    expected = outputs(model)
    # A router may pick another expert for a token, so most values are close, and not all.
    assert (expected - floats).abs().nanmedian() < 0.1 * floats[floats.isfinite()].std()
    bitlathe.save(model, tmp_path)
    loaded = bitlathe.load(tmp_path, exact=True)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert torch.equal(outputs(loaded), expected)
    assert torch.equal(outputs(model), expected)
    assert sum(map(is_quantized, loaded.parameters())) == count
    adapted = type(model).from_pretrained(tmp_path)
    outputs(adapted)  # RWKV divides some weights as it first runs
    torch.testing.assert_close(adapted.state_dict(), model.state_dict(), rtol=0, atol=0)
