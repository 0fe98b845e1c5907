"""The real torchao's loader and quantizers, on our operators."""

import subprocess
import sys

import pytest
import torch
from docs.pages import examples
from mps.machine import DEVICE, error, random_input, values_of

import bitlathe
from bitlathe_core.format import unpack_codes


@pytest.fixture(autouse=True)
def registered():
    bitlathe.compat.register_torchao_ops()


def float_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(128, 20))


def check(model, original, x):
    """The result is that of the weight that torchao chose, which is near the original."""
    layer = {name: tensor.cpu() for name, tensor in model[0].state_dict().items()}
    bits = model[0].nbit
    codes = unpack_codes(layer["packed_weights"], bits, 128)
    values = values_of(codes, layer["weight_scales"], layer["weight_zeros"], model[0].group_size)
    assert error(values, original[0].weight.detach()) < 1.5 / (2**bits - 1)
    got = model(x.to(model[0].bias.device))
    torch.testing.assert_close(
        got.cpu().double(), x.double() @ values.T + layer["bias"], rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("backend_name", ["cpu", "mps"])
@pytest.mark.parametrize("bits", range(1, 8))
def test_the_quantizer(bits, backend_name):
    from torchao.experimental.quant_api import UIntxWeightOnlyLinearQuantizer

    # It takes "mps", or None to leave the model where it is.
    device = "mps" if backend_name == DEVICE == "mps" else None
    quantizer = UIntxWeightOnlyLinearQuantizer(
        device=device, precision=torch.float32, bitwidth=bits, groupsize=64
    )
    with bitlathe.use(backend_name):
        check(quantizer.quantize(float_model()), float_model(), random_input(2, 1, 128))


def test_the_manuals_example():
    names = {"model": float_model()}
    exec(examples("docs/torchao.md")[0].code, names)
    assert names["model"][0].nbit == 3
    check(names["model"], float_model(), random_input(2, 128))


@pytest.mark.parametrize("algorithm", ["min_max", "hqq"])
def test_quantize_with_its_config(algorithm):
    from torchao.experimental.quant_api import UIntxWeightOnlyConfig
    from torchao.quantization import quantize_

    model = float_model().to(DEVICE)
    quantize_(model, UIntxWeightOnlyConfig(4, 32, algorithm))
    with bitlathe.use("mps"):
        check(model, float_model(), random_input(2, 128))


def test_its_model_exports_with_a_dynamic_batch():
    from torchao.experimental.quant_api import UIntxWeightOnlyLinearQuantizer

    model = UIntxWeightOnlyLinearQuantizer(bitwidth=3, groupsize=32).quantize(float_model())
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (random_input(4, 128),), dynamic_shapes=[batch])
    assert "torchao._linear_fp_act_3bit_weight" in program.graph_module.code
    assert torch.equal(program.module()(random_input(7, 128)), model(random_input(7, 128)))


def test_its_loader_fails_without_us_and_operators_that_exist_are_kept():
    """In a process of its own, since an operator cannot be taken back."""
    program = """
import importlib, pytest, torch, bitlathe
with pytest.raises(RuntimeError, match="libtorchao_ops_mps_aten"):
    importlib.import_module("torchao.experimental.ops.mps")

theirs = torch.library.Library("torchao", "FRAGMENT")
theirs.define(
    "_linear_fp_act_2bit_weight(Tensor A, Tensor B, int group_size, Tensor S, Tensor Z) -> Tensor"
)
theirs.impl("_linear_fp_act_2bit_weight", lambda A, B, *_: torch.full((1, 4), 42.0), "CPU")
assert torch.ops.torchao._linear_fp_act_2bit_weight.overloads() == ["default"]

bitlathe.compat.register_torchao_ops()
importlib.import_module("torchao.experimental.ops.mps")  # which adds its own meta kernels
bitlathe.compat.register_torchao_ops()

ops, A, S = torch.ops.torchao, torch.ones(1, 32), torch.ones(4, 1)
B = ops._pack_weight_3bit(torch.full((4, 32), 5, dtype=torch.uint8))
assert ops._linear_fp_act_3bit_weight(A, B, 32, S, S).tolist() == [[192] * 4]
assert ops._linear_fp_act_2bit_weight(A, B, 32, S, S).tolist() == [[42] * 4]
assert ops._linear_fp_act_2bit_weight(A, B, 32, S, S, out=torch.empty(0)).tolist() == [[42] * 4]
A, B, S = A.to("meta"), B.to("meta"), S.to("meta")
assert ops._linear_fp_act_3bit_weight(A, B, 32, S, S).shape == (1, 4)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
