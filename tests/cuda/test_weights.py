"""The layout, the launch plans and the many-row path, beyond the conformance suite."""

import itertools
from dataclasses import replace

import pytest
import torch
from cuda import cases
from cuda.stand_in.machine import MODELS

from bitlathe_core.contract import EmbeddingCall, LinearCall
from bitlathe_core.format import FLOAT_DTYPES, PLAIN, Encoding, StoredWeight, WeightInfo
from bitlathe_core.testing._layer_cases import LayerCase, layer_cases
from bitlathe_cuda import _kernels, _launches, _layout

CPU = torch.device("cpu")
INFO = WeightInfo(2, 16, 8, 16, torch.float32)


def counting_weight():
    codes = torch.arange(32, dtype=torch.uint8).view(2, 16)
    return _layout.FRAGMENTS.pack(StoredWeight(codes, torch.ones(2, 1), torch.zeros(2, 1)), INFO)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("inputs", ["lossless", "range", "non-finite", "gaussian"])
@pytest.mark.parametrize("exact", [False, True])
def test_many_rows_go_in_bounded_slabs(machine, monkeypatch, dtype, inputs, exact):
    monkeypatch.setattr(_kernels, "SLAB_BYTES", 128 * 131 * dtype.itemsize)
    made, options = machine(), {"dtype": dtype, "inputs": inputs, "exact": exact}
    made.check(cases.linear(129, (300, 131), bias=inputs != "range", **options))
    assert [product.d.rows for product in made.cublaslt.products] == [128, 128, 44]


@pytest.mark.parametrize("encoding", ["zero+blocks", "table+offsets"])
def test_format_2_goes_in_slabs_and_through_experts(machine, monkeypatch, encoding):
    monkeypatch.setattr(_kernels, "SLAB_BYTES", 1)
    monkeypatch.setattr(_layout, "SLAB_CODES", 1)
    made, case = machine(), cases.encoded(encoding)
    made.check(replace(case, rows=129))
    assert len(made.cublaslt.products) == 2

    kernel, rng = made.backend.select(case.call(CPU)), case.generator()
    weights, x = [case.weight(rng) for _ in "ab"], torch.eye(3, 200).half()
    ends = torch.tensor([1, 3], dtype=torch.int32)
    out = kernel.run_experts(x, ends, [case.pack(it, kernel, CPU) for it in weights])
    expected = [weights[row > 0].values()[:, row].tolist() for row in range(3)]
    torch.testing.assert_close(out, torch.tensor(expected).half())


def test_the_fused_kernel_takes_over_where_cublaslt_has_no_algorithm(machine):
    made = machine()
    made.cublaslt.lacks = lambda operation: True
    made.check(cases.linear(129))
    assert [launch.variant.kernel for launch in made.driver.launches] == ["linear"]


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("rows", [1, 16, 32])
def test_each_warp_of_an_h100s_block_goes_round_its_ring(machine, rows, backwards):
    made = machine(90)
    made.driver.backwards = backwards
    made.check(cases.linear(rows, (64, 6208), inputs="gaussian"))
    large = cases.linear(rows, (8192, 8192)).call(CPU)
    assert made.driver.launches[0].variant == _launches.fused(large, 132, 227 << 10).variant


def test_every_launch_fits_its_gpu():
    shapes = [(1, 1), (4096, 4096), (8192, 8192), (151936, 896)]
    weights = itertools.product(shapes, range(1, 9), (16, 32, 64), FLOAT_DTYPES)
    infos = [WeightInfo(*shape, *rest) for shape, *rest in weights]
    for index, info in enumerate(infos):  # the encoding that takes the most room
        table = tuple(0.9**code for code in range(2**info.bits))
        infos[index] = info.encoded(Encoding(table, None, 8) if index % 2 else PLAIN)
    limits = {model.shared_bytes for model in MODELS.values()}
    inputs = [(torch.float16, False), (torch.float32, False), (torch.float32, True)]
    for info, limit, (dtype, exact), rows in itertools.product(infos, limits, inputs, (1, 9, 128)):
        for fit in (_launches.fused, _launches.steady)[: 1 + (dtype == torch.float32)]:
            launch = fit(LinearCall(CPU, dtype, rows, info, exact), 108, limit)
            assert 1 <= launch.warps <= launch.variant.max_warps
            assert 2 <= launch.variant.stages <= 4
            assert launch.shared_bytes <= limit
            assert launch.warp_bytes % 16 == 0


def test_laying_out_in_slabs(machine, monkeypatch):
    monkeypatch.setattr(_layout, "SLAB_CODES", 1)
    machine().check(cases.dequantize((150, 100)))


@pytest.mark.parametrize(
    "spoil", [lambda it: it[:-1], lambda it: it.to("meta"), lambda it: it[:1].expand(len(it))]
)
def test_a_damaged_weight_never_reaches_a_kernel(machine, spoil):
    kernel = machine().backend.select(LinearCall(CPU, torch.float32, 1, INFO, False))
    with pytest.raises(ValueError, match="the cuda kernels need 4608 contiguous bytes on cpu"):
        kernel.run(torch.ones(16), (spoil(*counting_weight()),), None)


def test_a_weight_whose_storage_was_freed_never_reaches_a_kernel(machine):
    made, (data,) = machine(), counting_weight()
    kernel = made.backend.select(LinearCall(CPU, torch.float32, 1, INFO, False))
    data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="with no memory behind it"):
        kernel.run(torch.ones(16), (data,), None)
    assert not made.driver.launches


def test_a_misaligned_weight_works(machine):
    kernel = machine().backend.select(LinearCall(CPU, torch.float32, 1, INFO, False))
    shifted = torch.cat([torch.zeros(1, dtype=torch.uint8), *counting_weight()])[1:]
    assert kernel.run(torch.ones(16), (shifted,), None).tolist() == [120, 376]


def test_an_index_out_of_range_reads_nothing(machine):
    kernel = machine().backend.select(EmbeddingCall(CPU, torch.float32, INFO))
    rows = kernel.run(torch.tensor([-1, 2, 2**32, 1]), counting_weight())
    assert rows[:3].isnan().all()
    assert rows[3].tolist() == list(range(16, 32))


def test_sizes_beyond_32_bits_are_refused(machine):
    select = machine().backend.select
    assert "takes up to" in select(cases.linear(shape=(1, 2**24 + 1)).call(CPU)).reason
    assert "takes up to" in select(cases.linear(shape=(2**31, 16)).call(CPU)).reason
    assert "takes up to" in select(cases.linear(2**31).call(CPU)).reason
    assert "takes up to" in select(cases.matmul((2**31, 1, 1)).call(CPU)).reason


@pytest.mark.parametrize(
    "case",
    [
        cases.experts((0, 0, 1, 0), (70, 131), bits=3, dtype=torch.float32, spare=0),
        cases.experts((1,) * 8, bits=5, dtype=torch.bfloat16),
        cases.experts((25, 0, 2), bits=2),
        cases.experts((1, 150, 33), bits=8),
        cases.experts((1, *[0] * 254, 2, 3, 0, 1), (16, 64)),  # two launches
    ],
    ids=lambda case: f"{len(case.counts)}-experts-{sum(case.counts)}-rows",
)
def test_routed_experts(machine, case):
    made = machine()
    made.check(case)
    assert {launch.variant.kernel for launch in made.driver.launches} == {"experts"}


def test_wrong_ends_stay_inside_x(machine):
    kernel = machine().backend.select(LinearCall(CPU, torch.float32, 3, INFO, False))
    ends = torch.tensor([-5, 2, 1, 2**31 - 1], dtype=torch.int32)
    out = kernel.run_experts(torch.ones(3, 16), ends, [counting_weight()] * 4)
    assert out.tolist() == [[120, 376]] * 3


def test_verifys_layers_reach_every_block_shape_of_an_h100():
    calls = [case.call(CPU) for case in layer_cases() if isinstance(case, LayerCase)]
    variants = [_launches.fused(call, 132, 227 << 10).variant for call in calls if call.rows <= 128]
    assert {(it.tiles, it.row_tiles) for it in variants} == set(
        itertools.product((1, 2, 4), repeat=2)
    )
    assert any(call.rows > 128 and call.weight.n * call.weight.k > 1 << 25 for call in calls)
