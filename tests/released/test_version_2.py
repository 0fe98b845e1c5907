"""What users stored with the second release, which added tables and two-level scales, opens."""

from pathlib import Path

import pytest
import torch
import transformers
from models.zoo import IDS
from released.modules import Net
from weights.oracle import error

import bitlathe

FOLDER = Path(__file__).with_name("version-2")
EXPECTED = torch.load(FOLDER / "expected.pt")


def test_pickled_weights():
    weights = torch.load(FOLDER / "weights.pt", weights_only=True)
    assert weights.keys() == EXPECTED.keys() - {"net"}
    for kind, weight in weights.items():
        assert error(weight.dequantize(), EXPECTED[kind]) < 1e-6


def test_a_state_dict():
    net = Net()
    bitlathe.quantize(net, group_size=16, head_bits=4, per_layer={"mlp.2": 5}, exact=True)
    net.load_state_dict(torch.load(FOLDER / "state-dict.pt", weights_only=True))
    assert error(net(IDS), EXPECTED["net"]) < 1e-5


def test_a_folder():
    net = bitlathe.load(FOLDER / "folder", into=Net(), exact=True)
    assert error(net(IDS), EXPECTED["net"]) < 1e-5


@pytest.mark.parametrize("name", ["exported", "decomposed"])
def test_a_program(name):
    assert error(torch.export.load(FOLDER / f"{name}.pt2").module()(IDS), EXPECTED["net"]) < 1e-5


@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma2"])
@torch.no_grad()
def test_a_model_that_has_generated_and_its_cache(name, tmp_path):
    stored = torch.load(FOLDER / f"generated-{name}.pt", weights_only=False)
    recorded = torch.load(FOLDER / "generated-expected.pt")
    models, expected = [stored["model"]], recorded[name]
    bitlathe.save(stored["model"], tmp_path)
    # Another release of transformers may want attributes that its own pickled modules lack.
    models *= transformers.__version__ == recorded["transformers"]
    for model in [*models, bitlathe.load(tmp_path, exact=True)]:
        assert error(model(IDS).logits, expected) < 2e-3
    assert stored["cache"].get_seq_length() == IDS.shape[1] - 1
    for model in models:
        found = model(IDS[:, -1:], cache=stored["cache"]).logits
        assert error(found, expected[:, -1:]) < 2e-3
