"""What users stored with the first release, and the backends that they wrote for it, still work."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from choice.helpers import python
from docs.example_backend import assert_conforms, assert_is_chosen, install
from models.zoo import IDS, is_quantized
from released.modules import Net
from weights.oracle import error

import bitlathe

FOLDER = Path(__file__).with_name("version-1")
EXPECTED = torch.load(FOLDER / "expected.pt")
each_model = pytest.mark.parametrize("name", ["mixtral", "gpt2"])


def unpickle(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def test_weights_and_programs_open_after_nothing_but_an_import():
    script = """
import sys, torch, bitlathe
expected = torch.load(f"{sys.argv[1]}/expected.pt")
for name in ("weight", "experts", "parameter"):
    weight = torch.load(f"{sys.argv[1]}/{name}.pt", weights_only=True)
    torch.testing.assert_close(weight.dequantize(), expected[name])
ids = torch.tensor(eval(sys.argv[2]))
for name in ("decomposed", "exported"):
    program = torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()
    torch.testing.assert_close(program(ids), expected["state-dict"], rtol=0, atol=1e-4)
"""
    python("-c", script, FOLDER, IDS.tolist())


@each_model
def test_a_pickle_opens_with_no_import_of_ours(name):
    script = (
        "import sys, torch; print(torch.load(sys.argv[1], weights_only=False).config.model_type)"
    )
    assert python("-c", script, FOLDER / f"{name}.pt").stdout == f"{name}\n"


def test_a_layer():
    layer = unpickle("layer")
    assert (type(layer), layer.bits) == (bitlathe.nn.Linear, 2)
    assert error(layer(EXPECTED["x"]), EXPECTED["layer"]) < 1e-5


def test_a_layer_opens_with_weights_only_once_its_class_is_allowed():
    with torch.serialization.safe_globals([bitlathe.nn.Linear]):
        layer = torch.load(FOLDER / "layer.pt", weights_only=True)
    assert error(layer(EXPECTED["x"]), EXPECTED["layer"]) < 1e-5


@each_model
def test_a_transformers_model(name, tmp_path):
    model = unpickle(name)
    # Another release of transformers may want attributes that its own pickled modules lack.
    if transformers.__version__ == EXPECTED["transformers"]:
        assert error(model(IDS).logits, EXPECTED[name]) < 1e-5
    assert model.get_memory_footprint() < sum(4 * p.numel() for p in model.parameters()) / 2
    model.save_pretrained(tmp_path)
    assert error(bitlathe.load(tmp_path, exact=True)(IDS).logits, EXPECTED[name]) < 1e-5


def test_a_state_dict():
    net = Net()
    bitlathe.quantize(net, group_size=32, exact=True)
    net.load_state_dict(torch.load(FOLDER / "state-dict.pt", weights_only=True))
    assert is_quantized(net.head.weight)
    assert error(net(IDS), EXPECTED["state-dict"]) < 1e-5


def test_an_exported_program_can_still_be_decomposed():
    program = torch.export.load(FOLDER / "exported.pt2")
    codes = program.state_dict["mlp.0.weight"].codes
    decomposed = program.run_decompositions()
    assert any(torch.equal(tensor, codes) for tensor in decomposed.state_dict.values())
    assert error(decomposed.module()(IDS), EXPECTED["state-dict"]) < 1e-5


def test_the_objects_that_calls_return():
    results = unpickle("results")
    assert results["report"].converted == {"0": 4}
    assert type(results["report"]) is type(bitlathe.quantize(torch.nn.Linear(16, 2)))
    assert str(results["explanation"]).startswith("cpu runs ")
    assert results["status"] == bitlathe.backends()[-1]
    assert results["config"] == bitlathe.BitlatheConfig(bits=3, skip=["lm_head"])


def test_the_manuals_example_backend(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for path in (FOLDER / "backend").iterdir():
        shutil.copy(path, source / path.name.removesuffix(".txt"))
    installed = install(source, tmp_path / "installed")
    assert_is_chosen(installed)
    assert_conforms(source, installed)
