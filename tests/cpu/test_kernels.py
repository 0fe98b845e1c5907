"""What the conformance suite cannot know about: these kernels' own edges, threads and plans."""

import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
from weights.oracle import values

import bitlathe
from bitlathe_core.contract import DequantizeCall, EmbeddingCall, LinearCall
from bitlathe_core.format import StoredWeight, WeightInfo
from bitlathe_core.testing._invariance_cases import threads
from bitlathe_cpu import _runtime
from bitlathe_cpu._backend import CpuBackend
from bitlathe_cpu._kernels import native_operator
from bitlathe_cpu._layout import PANELS

CPU = torch.device("cpu")
each_isa = pytest.mark.parametrize("isa", _runtime.instruction_sets())


def make(codes, bits, group=64):
    """A weight whose values are `codes - 2**(bits - 1)`, as parts, info and float64."""
    n, k = codes.shape
    info = WeightInfo(n, k, bits, group, torch.float16)
    planes = (codes[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    packed = np.packbits(planes.reshape(n, -1).astype(np.uint8), axis=1, bitorder="little")
    scales = torch.ones(n, info.groups, dtype=torch.float16)
    stored = StoredWeight(torch.from_numpy(packed), scales, scales * -(2 ** (bits - 1)))
    return PANELS.pack(stored, info), info, codes - 2.0 ** (bits - 1)


def multiply(isa, x, parts, info, exact=False):
    call = LinearCall(CPU, x.dtype, len(x), info, exact)
    return CpuBackend(isa).select(call).run(x, parts, None).double().numpy()


def python(source, **env):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.check_output(command, env={**os.environ, **env}, text=True).strip()


@each_isa
@pytest.mark.parametrize("group", [16, 32, 64])
@pytest.mark.parametrize("bits", range(1, 9))
def test_no_activations_overflow_a_16_bit_sum(isa, bits, group):
    """Each row of x meets the codes that push its sums furthest, up and down."""
    rng = np.random.default_rng(bits)
    floors = np.linspace(0, 1, 60)[:, None]
    signs = np.where(rng.random((60, 512)) < np.resize([0, 0.5, 1], (60, 1)), -1, 1)
    x = rng.uniform(floors, np.minimum(floors + 0.1, 1), (60, 512)) * signs
    x[:, ::16] = signs[:, ::16]
    codes = np.concatenate([signs > 0, signs < 0]) * (2**bits - 1)
    parts, info, weight = make(codes, bits, group)
    got = multiply(isa, torch.from_numpy(x).float(), parts, info)
    half_step = 0.5 / 63
    assert (np.abs(got - x @ weight.T) <= half_step * np.abs(weight).sum(1)).all()


@each_isa
@pytest.mark.parametrize("k", [1, 16, 127, 128, 256, 512, 576])
@pytest.mark.parametrize("bits", [4, 7, 8])
def test_accuracy_holds_for_each_single_short_row(isa, bits, k):
    """With few spans, one unlucky span decides the error."""
    rng = np.random.default_rng(k)
    parts, info, weight = make(rng.integers(0, 2**bits, (512, k)), bits)
    x = rng.standard_normal((2000, k)).astype(np.float32)
    expected = x @ weight.T
    error = np.linalg.norm(multiply(isa, torch.from_numpy(x), parts, info) - expected, axis=1)
    assert (error <= 1e-2 * np.linalg.norm(expected, axis=1)).all()


@each_isa
@pytest.mark.parametrize("rows", [1, 8, 100])
@pytest.mark.parametrize(
    ("inputs", "weights"), [(1e-39, 1.0), (1e-39, 1e36), (1e-3, 1e36), (1e36, 1e-30)]
)
def test_the_ends_of_float32s_range(isa, rows, inputs, weights):
    rng = np.random.default_rng(0)
    w = bitlathe.quantize_weight(torch.from_numpy(rng.standard_normal((64, 512)) * weights).float())
    x = torch.from_numpy(rng.standard_normal((rows, 512)) * inputs).float()
    matrix, expected = w._matrix, x.double().numpy() @ values(w).double().numpy().T
    got = multiply(isa, x, matrix.parts_in(PANELS), matrix.info)
    assert np.linalg.norm(got - expected) <= 1e-2 * np.linalg.norm(expected)


@each_isa
@pytest.mark.parametrize("rows", [1, 8, 100])
def test_huge_channels_do_not_drown_the_others(isa, rows):
    """The weights ignore those channels, so the result is made of what rounding would lose."""
    rng = np.random.default_rng(0)
    codes, x = rng.integers(0, 16, (64, 1024)), rng.standard_normal((rows + 1, 1024), np.float32)
    huge = np.arange(5, 1024, 128)
    codes[:, huge], x[:, huge] = 8, 100 * x[:, huge]
    x[-1, 7] = np.nan
    parts, info, weight = make(codes, 4)
    got, expected = multiply(isa, torch.from_numpy(x), parts, info), x[:-1] @ weight.T
    assert np.linalg.norm(got[:-1] - expected) <= 1e-2 * np.linalg.norm(expected)
    assert np.isnan(got[-1]).all()


@each_isa
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("count", [1, 64])
def test_more_rows_than_the_scratch_holds_on_any_number_of_threads(isa, exact, count):
    rng = np.random.default_rng(0)
    parts, info, weight = make(rng.integers(0, 8, (35, 8192)), 3)
    x = rng.integers(-1, 2, (1001, 8192)).astype(np.float32)
    plan = native_operator(isa, info, torch.float32).plan(exact, len(x), count)
    assert plan["scratch_bytes"] < (x.nbytes if exact else x.size)
    with threads(count):
        got = multiply(isa, torch.from_numpy(x), parts, info, exact)
    np.testing.assert_allclose(got, x @ weight.T, atol=1e-2)


@each_isa
@pytest.mark.parametrize("seed", range(8))
def test_a_row_is_the_same_bits_among_any_rows_and_outputs_on_any_threads(isa, seed):
    """The first seeds have more rows than the scratch holds, and as many outputs as a head."""
    rng = np.random.default_rng(seed)
    sizes = [(1500, 20, 8192), (1500, 20, 2048), (7, 32_010, 512)]
    rows, n, k = sizes[seed] if seed < 3 else rng.integers([30, 17, 128], [400, 200, 3000])
    bits, exact = seed + 1, seed in (1, 6)
    codes = rng.integers(0, 2**bits, (n, k), dtype=np.uint8)
    x = torch.from_numpy(rng.standard_t(3, (rows, k))).float()
    with threads(2):
        whole = multiply(isa, x, *make(codes, bits)[:2], exact)
    for count in np.geomspace(1, rows, 8).astype(int):
        chosen, outputs = rng.permutation(rows)[:count], rng.permutation(n)[: rng.integers(1, 99)]
        with threads(int(rng.choice([1, 2, 5, 16, 64]))):
            part = multiply(isa, x[chosen], *make(codes[outputs], bits)[:2], exact)
        assert part.tobytes() == whole[np.ix_(chosen, outputs)].tobytes()


@each_isa
def test_a_row_with_too_many_outliers_keeps_its_largest(isa):
    """The weights ignore the four largest, which would drown their spans."""
    rng = np.random.default_rng(0)
    codes, x = rng.integers(0, 16, (64, 1024)), rng.standard_normal((50, 1024), np.float32)
    x[:, 9::64] = np.linspace(16, 32, 16)
    huge = [0, 300, 700, 1023]
    codes[:, huge], x[:, huge] = 8, 400
    parts, info, weight = make(codes, 4)
    got, expected = multiply(isa, torch.from_numpy(x), parts, info), x @ weight.T
    assert np.linalg.norm(got - expected) <= 2e-2 * np.linalg.norm(expected)


@each_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_round_as_torch_does(isa, dtype):
    """Every 16-bit value, each midpoint between two, and the floats on both sides of that."""
    values = torch.arange(2**15, dtype=torch.int16).view(dtype).double()
    values = values[values.isfinite()]
    above = torch.cat([values[1:], 2 * values[-1:] - values[-2]])
    middles = ((values + above) / 2).float()
    sides = [middles.nextafter(torch.tensor(end)) for end in (0.0, torch.inf)]
    wide = torch.cat([values.float(), middles, *sides])
    wide = torch.cat([wide, -wide])

    def as_offsets(offsets, out_dtype):
        info = WeightInfo(len(offsets), 1, 1, None, offsets.dtype)
        zeros = torch.zeros_like(offsets)[:, None]
        parts = PANELS.pack(StoredWeight(zeros.byte(), zeros, offsets[:, None]), info)
        return CpuBackend(isa).select(DequantizeCall(CPU, out_dtype, info)).run(parts)[:, 0]

    assert torch.equal(as_offsets(wide, dtype), wide.to(dtype))
    assert torch.equal(as_offsets(values.to(dtype), torch.float32), values.float())


def test_indexing_is_64_bit():
    """The last rows of this weight lie past 2**32 bytes."""
    info = WeightInfo(2**16 + 16, 2**16, 8, None, torch.float32)
    codes = torch.empty(info.n, info.k, dtype=torch.uint8)  # untouched pages cost no memory
    codes[-16:] = torch.arange(16, dtype=torch.uint8)[:, None]
    scales = torch.ones(info.n, 1)
    parts = PANELS.pack(StoredWeight(codes, scales, scales), info)
    got = multiply(None, torch.ones(1, info.k), parts, info)
    np.testing.assert_allclose(got[0, -16:], np.arange(1, 17) * 2**16, rtol=1e-4)
    look_up = CpuBackend().select(EmbeddingCall(CPU, torch.float32, info)).run
    assert (look_up(torch.tensor([info.n - 1]), parts) == 16).all()


@each_isa
@pytest.mark.parametrize("shape", [(1536, 576), (576, 1536), (192, 576), (4096, 14336)])
def test_plans_bound_scratch_and_feed_64_threads(isa, shape):
    operator = native_operator(isa, WeightInfo(*shape, 4, 64, torch.float16), torch.float32)
    for exact in (False, True):
        for rows in (256, 5120, 10**9):
            plan = operator.plan(exact, rows, 64)
            assert plan["scratch_bytes"] <= 8 << 20
            assert plan["workers"] == 64
            whole_tiles = rows * shape[0] // (16 * 64)  # the tile unit takes no less
            uses_tiles = isa == "amx" and not exact
            assert plan["tasks"] >= (min(2 * 64, whole_tiles) if uses_tiles else 2 * 64)


@each_isa
@pytest.mark.parametrize("count", [16, 64])
@pytest.mark.parametrize("shape", [(2048, 2048), (8192, 2048), (16384, 576), (4096, 14336)])
def test_many_threads_get_four_claims_each_if_there_are_the_tasks(isa, shape, count):
    operator = native_operator(isa, WeightInfo(*shape, 4, 64, torch.float16), torch.float32)
    for rows in (1, 4, 16, 256):
        plan = operator.plan(False, rows, count)
        assert plan["workers"] == count
        assert plan["tasks"] >= shape[0] // 64
        assert plan["claims"] >= min(4 * count, plan["tasks"])


def test_wrong_buffers_and_indices_never_reach_memory():
    parts, info, _ = make(np.zeros((16, 64), dtype=int), 4)
    with pytest.raises(ValueError, match="contiguous bytes"):
        multiply(None, torch.ones(1, 64), (parts[0][1:],), info)
    stored = PANELS.unpack(parts, info)
    with pytest.raises(ValueError, match="contiguous bytes"):
        PANELS.pack(stored._replace(scales=stored.scales[1:]), info)
    with pytest.raises(ValueError, match="multiple of 16"):
        PANELS.pack(stored, info._replace(group_size=24))
    look_up = CpuBackend().select(EmbeddingCall(CPU, torch.float32, info)).run
    for index in (-1, 16, 2**62):
        with pytest.raises(IndexError):
            look_up(torch.tensor([0, index]), parts)
    parts[0].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory behind it"):
        multiply(None, torch.ones(1, 64), parts, info)


def test_the_gil_is_released():
    """With forced switches out of the way, the other thread can only run during a kernel."""
    parts, info, _ = make(np.zeros((256, 1024), dtype=int), 4)
    x, out = torch.ones(512, 1024), torch.empty(512, 256)
    linear = native_operator(CpuBackend().isa, info, x.dtype).linear
    arguments = False, x.data_ptr(), 512, parts[0].data_ptr(), 0, out.data_ptr()
    gate, ran = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        gate.release()
        assert any(linear(*arguments) or ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_it_starts_no_threads_and_brings_no_openmp():
    assert python("""
        import os, re, torch, bitlathe
        def state():
            runtimes = re.findall(r"/\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read())
            return len(os.listdir("/proc/self/task")), set(runtimes)
        def run():
            w = bitlathe.quantize_weight(torch.randn(512, 512))
            bitlathe.linear(torch.randn(64, 512), w)
        torch.set_num_threads(1)
        before = state()
        run()
        alone = state() == before
        torch.set_num_threads(3)
        torch.ones(1 << 20).sum()
        before = state()
        run()
        print(alone, state() == before)
    """) == "True True"  # fmt: skip


@pytest.mark.parametrize(
    ("ceiling", "answer"),
    [
        ("portable", "cpu runs portable few-row"),
        (" AMX ", f"cpu runs {_runtime.instruction_sets()[-1]} few-row"),
        (
            "sse9",
            "BITLATHE_CPU_ISA must be one of portable, avx2, neon, avxvnni, i8mm, avx512, amx",
        ),
    ],
)
def test_the_variable_is_a_ceiling(ceiling, answer):
    source = """
        import torch, bitlathe
        w = bitlathe.quantize_weight(torch.randn(16, 128))
        print(bitlathe.explain(bitlathe.linear, torch.randn(1, 128), w))
    """
    assert answer in python(source, BITLATHE_CPU_ISA=ceiling)


def test_explain_names_the_kernel():
    w = bitlathe.quantize_weight(torch.randn(16, 128))

    def kernel(rows, **options):
        return bitlathe.explain(bitlathe.linear, torch.randn(rows, 128), w, **options).kernel

    isa = CpuBackend().isa
    assert kernel(1) == f"{isa} few-row"
    assert kernel(512) == f"{isa} many-row"
    assert kernel(1, exact=True) == f"{isa} exact"


@pytest.mark.parametrize("bits", range(1, 9))
def test_many_rows_pass_the_self_test_of_their_variant(bits):
    torch.manual_seed(0)
    weight = bitlathe.quantize_weight(torch.randn(96, 256), bits=bits)
    x = torch.randn(200, 256)
    with bitlathe.use("cpu"):
        error = bitlathe.linear(x, weight) - x @ weight.dequantize().T
    assert error.norm() < 1e-2 * (x @ weight.dequantize().T).norm()
