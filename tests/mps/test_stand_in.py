"""The stand-in accepts and refuses what torch and Metal do."""

import pytest
import torch
from mps.stand_in.library import MetalError
from simt.program import KernelError

SOURCE = """
kernel void fill(device float* out, constant float& value, uint3 at [[thread_position_in_grid]]) {
  out[at.x] = value;
}
kernel void copy_longs(device long* out [[buffer(1)]], constant long* from [[buffer(0)]],
                       uint3 at [[thread_position_in_grid]]) {
  out[at.x] = from[at.x];
}
kernel void copy_ints(device int* out, constant int* from, uint3 at [[thread_position_in_grid]]) {
  out[at.x] = from[at.x];
}
kernel void positions(device int* out, uint3 at [[thread_position_in_grid]],
                      uint3 block [[threadgroup_position_in_grid]],
                      uint simd_index [[simdgroup_index_in_threadgroup]]) {
  out[at.y * 128 + at.x] = int(block.y * 100 + block.x * 10 + simd_index);
}
kernel void halve(device float* out) { out[0] *= 0.5f; }
kernel void fits(device float* out) {
  threadgroup float memory[8192];
  out[0] = memory[8191];
}
kernel void does_not_fit(device float* out) {
  threadgroup float memory[8192];
  threadgroup float more[1];
  out[0] = memory[0] + more[0];
}
kernel void diverges(device float* out, uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float memory[128];
  simdgroup_float8x8 block;
  simdgroup_load(block, memory + lane, 8);
  out[0] = 0.0f;
}
"""


def compile_shader(source):
    return torch.mps.compile_shader(f"#include <metal_stdlib>\nusing namespace metal;\n{source}")


@pytest.fixture(scope="module")
def library():
    return compile_shader(SOURCE)


def test_threads_default_to_the_first_tensor_which_is_bound_at_its_offset(library):
    out = torch.zeros(5)
    library.fill(out[1:4], 2.5)
    assert out.tolist() == [0, 2.5, 2.5, 2.5, 0]


def test_strides_are_ignored(library):
    out = torch.zeros(6)
    library.fill(out[::2], 1.0)
    assert out.tolist() == [1, 1, 1, 0, 0, 0]


def test_integers_arrive_as_64_bits_unless_they_are_cast(library):
    longs, ints = torch.zeros(2, dtype=torch.int64), torch.zeros(2, dtype=torch.int32)
    library.copy_longs((2**40, -1), longs)
    assert longs.tolist() == [2**40, -1]
    library.copy_ints(ints, [7, 8])
    assert ints.tolist() == [7, 0]
    library.copy_ints(ints, [7, 8], arg_casts={1: "int32"})
    assert ints.tolist() == [7, 8]


def test_threads_is_the_total_and_need_not_fill_the_last_group(library):
    out = torch.zeros(2, 128, dtype=torch.int32)
    library.positions(out, threads=(128, 2), group_size=(64, 1))
    assert out[:, ::32].tolist() == [[0, 1, 10, 11], [100, 101, 110, 111]]
    values = torch.zeros(64)
    library.fill(values, 1.0, threads=40, group_size=32)
    assert values.sum() == 40


def test_subnormal_floats_are_flushed_and_threadgroup_memory_starts_undefined(library):
    out = torch.tensor([2.0**-126])
    library.halve(out)
    assert out.item() == 0
    library.fits(out)
    assert out.isnan()


OUT = torch.zeros(4)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "message"),
    [
        ("nothing", (), {}, RuntimeError, "Failed to create function state object"),
        ("fill", (OUT, None), {}, RuntimeError, "Unsupported argument type"),
        ("fill", (OUT, []), {}, RuntimeError, "Empty list"),
        ("fill", (1.0, 1.0), {}, RuntimeError, "Number of threads is undefined"),
        ("fill", (OUT, 1.0), {"threads": (1, 1, 1, 1)}, RuntimeError, "size"),
        ("fill", (OUT, 1.0), {"threads": (4, 1), "group_size": 4}, RuntimeError, "group_size"),
        ("fill", (OUT, 1.0), {"threads": (4, 1), "group_size": (33, 32)}, ValueError, "1024"),
        ("fill", (OUT, 1.0), {"threads": 0, "group_size": 32}, MetalError, "cannot dispatch"),
        ("fill", (OUT, 1.0), {"arg_casts": "fp8"}, RuntimeError, "Unsupported cast"),
        ("fill", (OUT,), {}, MetalError, "missing buffer binding at index 1"),
        ("fill", (OUT,) * 32, {}, MetalError, "31 slots"),
        ("fill", (OUT, [0] * 513), {}, MetalError, "4104 inline bytes"),
        ("fill", (1.0, 1.0), {"threads": 1}, MetalError, "may be written to"),
        ("fill", (OUT, OUT.half()[1:]), {}, MetalError, "multiple of 4"),
        ("fill", (OUT.double(), 1.0), {}, TypeError, "float64"),
        ("fill", (OUT, 1.0), {"threads": 5}, KernelError, "heap-buffer-overflow"),
        ("fill", (OUT.half()[1:], 1.0), {"threads": 1}, KernelError, "misaligned"),
        ("does_not_fit", (OUT,), {}, KernelError, "32 KB"),
        ("diverges", (OUT,), {"threads": 32}, KernelError, "differ in their matrix operations"),
    ],
)
def test_a_bad_launch_is_refused(library, name, arguments, options, error, message):
    with pytest.raises(error, match=message):
        getattr(library, name)(*arguments, **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("kernel void f(device int* a) { threadgroup int* b = a; *b = 1; }", "__local.*__global"),
        ("kernel void f(constant int* a) { const device int* b = a; (void)b; }", "__constant"),
        ("inline thread int* f(device int* a) { return a; }", "__private.*__global"),
        ("kernel void f(constant int* a) { *a = 1; }", "not assignable"),
        ("inline int f(const int* a) { return *a; }", "needs an address space"),
        ("kernel void f(threadgroup int* a) { *a = 1; }", "device or constant"),
        ("kernel void f(device int* a [[buffer(31)]]) { *a = 1; }", "out of range"),
        ("kernel void f(uint a [[thread_index]]) { (void)a; }", "thread_index"),
        ("inline int f() { threadgroup int a[1]; return a[0]; }", "non-kernel function"),
        ("constexpr int kOne = 1;", "constant address space"),
        ("inline float f(float a) { double b = a; return float(b); }", "poisoned"),
        ("inline bfloat f(float a) { return a; }", "implicit conversion"),
        ("inline int f() { auto g = [] { return 1; }; return g(); }", "lambdas"),
        ("inline int f() { if constexpr (true) return 1; }", r"C\+\+17"),
        ("// \N{MULTIPLICATION SIGN}", "ASCII"),
    ],
)
def test_what_is_not_metal_does_not_compile(source, message):
    with pytest.raises(SyntaxError, match=message):
        compile_shader(source)
