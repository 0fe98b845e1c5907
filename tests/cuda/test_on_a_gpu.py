"""What no stand-in can show. This file is collected only where torch has a GPU."""

import json
import subprocess
import sys

import pytest
import torch
from cuda import cases

import bitlathe
from bitlathe_core.testing import Conformance
from bitlathe_cuda._backend import CudaBackend


@pytest.mark.parametrize("index", range(torch.cuda.device_count()))
@pytest.mark.parametrize("rows", [1, 16, 128, 300])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_weight_that_fills_the_gpu(index, rows, dtype):
    suite = Conformance()
    suite.device = f"cuda:{index}"
    suite.test_case(CudaBackend(), cases.linear(rows, (8200, 4200), dtype=dtype))


@pytest.mark.parametrize("rows", [1, 300])
def test_a_graph_replays_with_new_inputs(rows):
    w = bitlathe.quantize_weight(torch.randn(520, 1024, device="cuda"))
    x = torch.randn(rows, 1024, device="cuda", dtype=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call for this shape, on a side stream
        y = bitlathe.linear(x, w)
    for _ in range(3):
        x.normal_()
        graph.replay()
        expected = x.double() @ w.dequantize().double().T
        assert (y - expected).norm() < 2e-3 * expected.norm()


def test_the_bench_races_both_peers():
    options = ["--device=cuda", "--bits=4", "--rows=1", "--dtype=float16", "--seconds=0", "--json"]
    command = [sys.executable, "-c", "from bitlathe._cli import main; main()", "bench", *options]
    (cell,) = json.loads(subprocess.check_output(command))["cells"]
    assert cell["ours"]["kernel"] == "cuda: fused 8-row"
    assert {peer["family"] for peer in cell["peers"]} == {"cublas", "torch"}, cell["declined"]
