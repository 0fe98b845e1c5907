"""The backend behind bitlathe's own interface: on the GPU, or else on the stand-ins."""

import copy

import pytest
import torch
from cuda.stand_in.machine import DEVICE

import bitlathe
from bitlathe._backends import registry
from bitlathe._base.capture import capture
from bitlathe._bench import cuda as bench
from bitlathe._bench.entrant import Problem
from bitlathe._bench.race import Runner


def error(got, expected):
    return (got.cpu().double() - expected).norm() / expected.norm()


def test_the_self_test_passes_and_a_users_calls_land_here(registered):
    torch.manual_seed(0)
    codes = torch.randint(8, (70, 100), dtype=torch.uint8)
    scales, offsets, perm = torch.rand(70, 4), torch.randn(70, 4), torch.randperm(100).int()
    values = torch.empty(70, 100, dtype=torch.float64)
    group = torch.arange(100) // 32
    values[:, perm] = codes * scales[:, group].double() + offsets[:, group]
    w = bitlathe.QuantizedWeight.from_codes(
        codes, scales, offsets, bits=3, group_size=32, perm=perm
    )
    w = copy.deepcopy(w.to(DEVICE))
    assert torch.equal(w.scales.cpu(), scales)
    assert error(w.dequantize(), values) < 1e-6

    for rows, kernel in [(2, "fused 8-row exact"), (200, "dequantize into cuBLASLt")]:
        x = torch.randn(rows, 200, device=DEVICE)[:, ::2].requires_grad_()
        choice = bitlathe.explain(bitlathe.linear, x, w, exact=True)
        assert (choice.backend, choice.kernel) == ("cuda", kernel)
        y = bitlathe.linear(x, w, exact=True)
        assert error(y, x.cpu().double() @ values.T) < 1e-5
        y.sum().backward()
        assert error(x.grad, values.sum(0).expand(rows, -1)) < 1e-5

    a, b, bias = (torch.randn(size, device=DEVICE) for size in [(2, 3, 9), (9, 5), (5,)])
    assert bitlathe.explain(bitlathe.matmul, a, b, bias).backend == "cuda"
    expected = (a.double() @ b.double() + bias).relu().cpu()
    assert error(bitlathe.matmul(a, b, bias, activation="relu"), expected) < 1e-6


def test_the_bench_says_why_it_cannot_race(monkeypatch):
    monkeypatch.setattr(registry, "_registry", None)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(bitlathe.NoBackendError, match="built without CUDA"):
        bench.description()


def test_the_bench_counts_every_call_in_a_graph(registered, monkeypatch):
    calls = []
    linear = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, w: calls.append(w) or linear(x, w))
    problem = Problem(64, 128, 64, torch.device(DEVICE), working_set=5 * 64 * 128 * 2)
    (peer,) = bench.peers("cublas", False, {})
    entrant = bench.in_graph(peer.build(problem), problem)
    Runner(entrant, torch.randn(3, 128, device=DEVICE), problem.n)  # checks the output
    assert entrant.products_per_call == (len(calls) - 1) / 2 == 35  # a rehearsal, and the capture
    assert len(set(map(id, calls))) == 5


def test_a_capture_itself_has_no_effect_and_a_replay_reads_new_inputs(registered):
    x, total = torch.ones(3, device=DEVICE), torch.zeros(3, device=DEVICE)
    replay, result = capture(x.device, lambda: total.add_(x) * 2)
    assert total.tolist() == [1, 1, 1]  # from the rehearsal
    x.fill_(5)
    replay()
    assert result.tolist() == [12, 12, 12]
