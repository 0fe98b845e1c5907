"""The shim computes what a device would, and catches the faults that it is there to catch."""

from ctypes import c_float, c_int

import pytest
import torch
from simt.program import KernelError, Program

SOURCE = r"""
#include "simt.h"
using simt::self;

struct Scaling { int count; const float* x; float factor; };

void sum_blocks(Scaling in, float* out, const int& synchronize) {
  const unsigned i = self().block_index.x * self().block_size.x + self().index.x;
  float sum = int(i) < in.count ? in.x[i] * in.factor : 0;
  for (unsigned step = 16; step; step /= 2) sum += simt::shuffle(sum, self().lane ^ step);
  auto* sums = static_cast<float*>(simt::shared_memory());
  if (self().lane == 0) sums[self().subgroup] = sum;
  if (synchronize) simt::barrier();
  if (self().index.x == 0) out[self().block_index.x] = sums[0] + sums[1];
}
SIMT_KERNEL("sum", sum_blocks);

SIMT_KERNEL("halves", +[](int* out) {
  const unsigned lane = self().lane;
  out[lane] = lane < 16 ? simt::shuffle(lane, 3, 0xffff) : simt::shuffle(lane, 17, 0xffff0000);
});
SIMT_KERNEL("write", +[](int* out, int index) { out[index] = 1; });
SIMT_KERNEL("wide", +[](long* out) { *out = 1; });
SIMT_KERNEL("early exit", +[] { if (self().index.x) simt::barrier(); });
SIMT_KERNEL("lost lane", +[] { if (self().lane) simt::subgroup_barrier(); });
SIMT_KERNEL("idle lane", +[] { if (self().lane < 2) simt::shuffle(1, 5, 3); });
void two_barriers() {
  if (self().subgroup) simt::barrier();
  else simt::barrier();
}
SIMT_KERNEL("two barriers", two_barriers);
"""


@pytest.fixture(scope="module")
def program():
    return Program(SOURCE)


def sum_blocks(program, *, count=100, synchronize=1, shared_bytes=8, backwards=False):
    out = torch.zeros(2)
    scaling = (c_int(count), torch.arange(100.0), c_float(2))
    arguments = [scaling, out, torch.tensor(synchronize, dtype=torch.int32)]
    program.launch(
        "sum", grid=2, block=64, arguments=arguments, shared_bytes=shared_bytes, backwards=backwards
    )
    return out


@pytest.mark.parametrize("backwards", [False, True])
def test_shuffles_barriers_and_shared_memory(program, backwards):
    expected = [2 * sum(range(64)), 2 * sum(range(64, 100))]
    assert sum_blocks(program, backwards=backwards).tolist() == expected


def test_a_missing_barrier_shows(program):
    assert sum_blocks(program, synchronize=0).isnan().all()


def test_parts_of_a_subgroup_exchange_apart(program):
    out = torch.zeros(32, dtype=torch.int32)
    program.launch("halves", grid=1, block=32, arguments=[out])
    assert out.tolist() == [3] * 16 + [17] * 16


@pytest.mark.parametrize("fault", [{"count": 101}, {"shared_bytes": 4}])
def test_overruns_show_and_the_next_launch_works(program, fault):
    with pytest.raises(KernelError, match="heap-buffer-overflow"):
        sum_blocks(program, **fault)
    assert sum_blocks(program).isfinite().all()


def test_a_view_keeps_its_own_bounds_and_alignment(program):
    whole = torch.zeros(16, dtype=torch.int32)
    program.launch("write", grid=1, block=1, arguments=[whole[4:8], c_int(3)])
    assert whole.nonzero().tolist() == [[7]]
    for index in (-1, 4):
        with pytest.raises(KernelError, match="AddressSanitizer"):
            program.launch("write", grid=1, block=1, arguments=[whole[4:8], c_int(index)])
    with pytest.raises(KernelError, match="misaligned"):
        program.launch("wide", grid=1, block=1, arguments=[whole[1:]])


@pytest.mark.parametrize(
    ("name", "arguments", "report"),
    [
        ("early exit", [], "deadlock"),
        ("lost lane", [], "deadlock"),
        ("two barriers", [], "divergence"),
        ("idle lane", [], "took no part"),
        ("unknown", [], "no kernel"),
        ("wide", [], "number of arguments"),
        ("wide", [c_int(0)], "size"),
    ],
)
def test_faults_are_reported(program, name, arguments, report):
    with pytest.raises(KernelError, match=report):
        program.launch(name, grid=1, block=64, arguments=arguments)
