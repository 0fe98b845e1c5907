import os
import subprocess
import sys

import pytest
import torch
from models.zoo import IDS, Net, build, is_quantized, logits, quantized_with_twin
from weights.oracle import error

import bitlathe

BATCH = ({0: torch.export.Dim("batch")},)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_a_model_that_never_ran_compiles_to_one_graph(no_dequantizing):
    net, twin = quantized_with_twin(Net())
    compiled = torch.compile(net, fullgraph=True, dynamic=True)
    with torch.no_grad():
        assert error(compiled(IDS), twin(IDS)) < 1e-5
        with torch.compiler.set_stance("fail_on_recompile"):
            ids = torch.randint(96, (5, 3))
            assert error(compiled(ids), twin(ids)) < 1e-5
    assert is_quantized(net.mlp[0].weight)


def test_compiled_gradients():
    net, twin = quantized_with_twin(Net())
    torch.compile(net, fullgraph=True, backend="aot_eager")(IDS).square().sum().backward()
    twin(IDS).square().sum().backward()
    assert error(net.mlp[0].bias.grad, twin.mlp[0].bias.grad) < 1e-5


def test_a_compiled_model_sees_later_changes():
    (net, _), (other, twin) = quantized_with_twin(Net()), quantized_with_twin(Net())
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        compiled(IDS)
        net.load_state_dict(other.state_dict())
        assert error(compiled(IDS), twin(IDS)) < 1e-5
        with bitlathe.use("reference"):
            assert error(compiled(IDS), twin(IDS)) < 1e-5
    for model in (net, twin):
        model.mlp[0].weight.data.mul_(2)
    assert error(compiled(IDS), twin(IDS)) < 1e-5
    net.bfloat16()
    assert compiled(IDS).dtype == torch.bfloat16


def test_linear_on_a_layers_weight_compiles(no_dequantizing):
    layer, twin = quantized_with_twin(torch.nn.Linear(40, 8, bias=False), exact=False)
    run = torch.compile(
        lambda x: bitlathe.linear(x, layer.weight, exact=True), fullgraph=True, backend="aot_eager"
    )
    x = torch.randn(3, 40)
    assert error(run(x), twin(x)) < 1e-5


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_transformers_models_compile_whole(name, no_dequantizing):
    model, twin = quantized_with_twin(build(name))
    with torch.no_grad():
        found = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS, logits_to_keep=2)
    assert error(found.logits, logits(twin)[:, -2:]) < 1e-5


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict, no_dequantizing):
    net, twin = quantized_with_twin(Net())
    program = torch.export.export(net, (IDS,), dynamic_shapes=BATCH, strict=strict)
    ids = torch.randint(96, (7, 6))
    assert error(program.module()(ids), twin(ids)) < 1e-5
    assert is_quantized(program.state_dict["mlp.0.weight"])


RUN_PROGRAMS = """
import sys, torch, bitlathe
ids, expected = torch.load(sys.argv[1])
for path in sys.argv[2:]:
    torch.testing.assert_close(torch.export.load(path).module()(ids), expected, rtol=0, atol=1e-3)
"""


@pytest.mark.parametrize(
    "variable", [{"BITLATHE_CPU_ISA": "portable"}, {"BITLATHE_DISABLE": "cpu"}]
)
def test_an_exported_program_runs_on_other_kernels(tmp_path, variable):
    net, twin = quantized_with_twin(Net())
    program = torch.export.export(net, (IDS,), dynamic_shapes=BATCH)
    lowered = program.run_decompositions()
    assert any(torch.equal(t, net.mlp[0].weight.codes) for t in lowered.state_dict.values())
    paths = [tmp_path / name for name in ("data", "whole.pt2", "lowered.pt2")]
    ids = torch.randint(96, (3, 6))
    torch.save((ids, twin(ids).detach()), paths[0])
    torch.export.save(program, paths[1])
    torch.export.save(lowered, paths[2])
    command = [sys.executable, "-c", RUN_PROGRAMS, *paths]
    result = subprocess.run(command, env=os.environ | variable, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
def test_a_jit_trace_is_refused_since_it_would_save_zeros():
    net, _ = quantized_with_twin(Net())
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(net, IDS)
