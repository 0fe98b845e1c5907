"""The interpreter has to notice a broken kernel, or its passes would mean nothing."""

import re

import numpy as np
import pytest
from cutedsl.stand_in.ptx import Fault, Kernel

from bitlathe_cutedsl._variant import Variant

K = 2048


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    from cutlass.base_dsl.compiler import CompileCallable

    from bitlathe_cutedsl._device.linear import specialize

    folder = tmp_path_factory.mktemp("ptx")
    options = f"--gpu-arch sm_90 --keep-ptx --dump-dir {folder}"
    CompileCallable()(*specialize(Variant(4, 32, 1, "float32", "float32")), options=options)
    return next(folder.glob("*.ptx")).read_text()


def run(text, k=K, shift=0):
    """Every byte of codes is 0x31, and x is 1, 0, 1, 0... So each output is 2 * K / 2 + K / 2."""
    x = np.resize(np.float32([1, 0]), K + shift)[shift:]
    codes, out = np.full(4 * K // 2, 0x31, np.uint8), np.zeros(4, np.float32)
    arrays = x, codes, np.full(4, 2, np.float32), np.ones(4, np.float32), out
    addresses = [array.ctypes.data for array in arrays]
    arguments = [*addresses[:4], 0, addresses[4], 1, 4, k, 1, 1, k // 32]
    Kernel(text).run(1, 64, arguments, [array.view(np.uint8) for array in arrays])
    return out.tolist()


def changed(text, pattern, replacement):
    text, count = re.subn(pattern, replacement, text, count=1)
    assert count == 1
    return text


def test_the_kernel_as_it_is(text):
    assert run(text) == [3072] * 4


def test_one_wrong_mask_changes_the_numbers(text):
    assert run(changed(text, r"(lop3\.b32 [^;]*), 15,", r"\1, 14,")) != run(text)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"bar\.sync\s+0;", "", "a race"),
        (r"bar\.sync", "setp.eq.u32 %p1, %tid.x, 3; @%p1 ret; bar.sync", "deadlock"),
        (r"shfl\.sync", "setp.eq.u32 %p1, %tid.x, 3; @%p1 ret; shfl.sync", "deadlock"),
        (r"bar\.sync", "setp.ge.u32 %p1, %tid.x, 32; @%p1 ret; bar.sync", "deadlock"),
        (r"fma\.rn", "fma.rz", "unknown instruction fma.rz.f32"),
        (r"add\.f32", "add.f32.bf16", "unknown instruction add.f32.bf16"),
        (r"bar\.sync", "$again: bra $again; bar.sync", "endless"),
        (r"(\.shared \.align \d+ \.b8 \w+)\[\d+\]", r"\1[16]", "out of bounds in shared"),
    ],
)
def test_faults_in_the_code(text, pattern, replacement, message):
    with pytest.raises(Fault, match=message):
        run(changed(text, pattern, replacement))


STORE, LOAD = "st.shared.b32 [word], %r1;", "ld.shared.b32 %r1, [word];"


def on_one_word(*statements):
    """Runs them on two warps, of whose threads %p0 marks the first and %p1 the last."""
    text = f""".target sm_90 .entry f() .maxntid 64 {{
        .reg .pred %p<2>; .reg .b32 %r<2>; .shared .align 4 .b8 word[4];
        setp.eq.u32 %p0, %tid.x, 0; setp.eq.u32 %p1, %tid.x, 63; {" ".join(statements)} }}"""
    Kernel(text).run(1, 64, [], [])


@pytest.mark.parametrize(("one", "other"), [("@%p0", "@%p1"), ("@%p1", "@%p0")])
@pytest.mark.parametrize(("first", "second"), [(STORE, LOAD), (LOAD, STORE), (STORE, STORE)])
def test_a_write_needs_a_barrier_on_each_side(one, other, first, second):
    written = f"{one} {STORE} bar.sync 0;"
    on_one_word(written, one, first, "bar.sync 0;", other, second)
    with pytest.raises(Fault, match=r"a race.*, in @%p\d (ld|st)\.shared"):
        on_one_word(written, one, first, other, second)


def test_faults_in_the_arguments(text):
    with pytest.raises(Fault, match="out of bounds"):
        run(text, k=K + 32)
    with pytest.raises(Fault, match="misaligned access of 16 bytes"):
        run(text, shift=1)
