"""Devices, streams, threads, graph capture and caches, on the stand-ins."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda import cases
from cuda.stand_in.driver import Model, stream_of
from cuda.stand_in.machine import HAS_ROW_SCALES

from bitlathe_cuda import _peaks, _runtime

EVERY_KIND = [
    *(cases.linear(), cases.linear(129), cases.dequantize(), cases.embedding()),
    *(cases.matmul(), cases.scaled()),
]


def test_work_goes_to_the_device_and_current_stream_of_its_call(machine):
    made = machine(80, 90)
    made.driver.thread.contexts.append(1)  # the first GPU is current throughout
    for ordinal, stream in [(1, 0), (0, 3), (1, 7)]:
        made.current_device, made.current_stream = ordinal, stream
        made.driver.launches.clear()
        made.cublaslt.products.clear()
        for case in EVERY_KIND:
            made.check(case)
        work = [*made.driver.launches, *made.cublaslt.products]
        assert {it.stream for it in work} == {stream_of(ordinal, stream)}
        assert made.driver.thread.contexts == [1]
    assert made.cublaslt.handles == [1, 0]
    assert len(made.driver.modules) == 2 * 5


def test_each_gpu_answers_for_itself(machine):
    made = machine(Model(75, 1, 64 << 10), 80, 90)
    calls = [cases.scaled("fp8").call(torch.device("cuda", index)) for index in range(3)]
    old, ampere, hopper = map(made.backend.select, calls)
    assert old.reason == "a GPU of compute capability 7.5; it needs 8.0 or later"
    assert ampere.reason == "fp8 on a GPU of compute capability 8.0; it needs 8.9 or later"
    assert hopper.name == ("cuBLASLt fp8" if HAS_ROW_SCALES else "cuBLASLt fp8, then rescale")
    assert made.driver.retained == {2}


def test_a_gpu_from_the_future_runs(machine):
    made = machine(Model(130, 4, 227 << 10))
    made.check(cases.linear())
    assert "compute_120" in made.backend.details()["cuda:0"]


def test_first_calls_may_come_during_graph_capture(machine):
    made = machine()
    made.driver.capturing = True
    for case in EVERY_KIND:
        made.check(case)
    assert made.driver.thread.capture_mode == 0


def test_threads_share_kernels_and_plans(machine):
    made = machine()
    kernel = made.backend.select(cases.matmul(activation=None).call(torch.device("cpu")))

    def work(number):
        a, b = torch.ones(5, 40).half(), torch.ones(24, 40).half().T
        for _ in range(5):
            assert (kernel.run(a, b, torch.full((24,), number).half()) == 40 + number).all()
        made.check(cases.linear())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
    assert made.cublaslt.handles == [0]


def test_plans_are_reused_and_bounded(machine, monkeypatch):
    monkeypatch.setattr(_runtime, "PLANS_KEPT", 4)
    made, cpu = machine(), torch.device("cpu")
    first = cases.matmul((1, 8, 8))
    kernel = made.backend.select(first.call(cpu))
    made.backend.select(first.call(cpu))
    assert len(made.cublaslt.algorithms) == 1
    for m in range(2, 12):
        made.backend.select(cases.matmul((m, 8, 8)).call(cpu))
    assert made.backend.runtime.gpu(0).plan.cache_info().currsize == 4
    first.check(kernel, cpu)  # a kernel outlives its plan's place in the cache


def test_a_failed_launch_raises_and_restores_the_context(machine):
    made = machine()
    made.current_stream = 0x1000  # another device's
    with pytest.raises(RuntimeError, match="the CUDA driver could not launch a kernel: 400"):
        made.check(cases.linear())
    with pytest.raises(RuntimeError, match="cuBLASLt could not multiply"):
        made.check(cases.matmul())
    assert made.driver.thread.contexts == []


def test_the_peaks_are_measured_on_real_work(machine, monkeypatch):
    monkeypatch.setattr(_peaks, "READ_BYTES", 1024)
    monkeypatch.setattr(_peaks, "PRODUCT_SIZE", 16)
    made = machine()
    limits = _peaks.measure(made.backend.runtime.gpu(0), torch.device("cpu"))
    assert set(limits) == {"bytes_per_second", "multiply_adds_per_second"}
    assert {product.d.rows for product in made.cublaslt.products} == {16}
    assert min(limits.values()) > 0
