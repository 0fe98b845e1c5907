"""Each kernel is broken on purpose, to see the conformance suite fail."""

import shutil

import pytest
import torch

from bitlathe_ascend import _compiler, _libraries, _runtime
from bitlathe_ascend._backend import AscendBackend
from bitlathe_ascend._bindings import native
from bitlathe_core import LibrarySpec, load_library
from bitlathe_core.testing import Conformance
from bitlathe_core.testing._dense_cases import MulCase
from bitlathe_core.testing._weight_cases import DequantizeCase, EmbeddingCase, LinearCase

EDITS = [
    ("chunk.h", "int Bits = 8", "int Bits = 1"),  # No fault: one width builds much faster.
    ("linear.asc", "offset * input_sums[r]", "offset * input_sums[0]"),
    ("dequantize.asc", "first + row : indices[row]", "first + row / 2 : indices[0]"),
    ("mul.asc", "read_float(b, at.b, p.b", "read_float(b, at.b / 2, p.b"),
    ("mul.asc", "left[j] * right[j]", "left[j] * right[0]"),
]
WEIGHT = 1, 32, (7, 100), torch.float32, torch.float16
FLOATS = (torch.float32,) * 3


@pytest.fixture(scope="module")
def broken_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("broken")
    sources = shutil.copytree(_compiler.SOURCES, folder / "sources")
    for name, old, new in EDITS:
        text = (sources / name).read_text()
        assert text.count(old) == 1, old
        (sources / name).write_text(text.replace(old, new))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compiler, "SOURCES", sources)
        _compiler.Toolchain.find().compile(_compiler.Options(), folder / "libbroken.so")
    return load_library(LibrarySpec("broken", folders=[folder]))


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("linear_kernel", LinearCase(*WEIGHT, 3, True, True, "lossless")),
        ("dequantize_kernel", DequantizeCase(*WEIGHT)),
        ("dequantize_kernel", EmbeddingCase(*WEIGHT, 3)),
        ("mul_kernel", MulCase(FLOATS, "same", (257,))),
        ("mul_vectors_kernel", MulCase(FLOATS, "same", (256,))),
    ],
    ids=str,
)
def test_a_fault_is_caught(stand_in, broken_library, monkeypatch, kernel, case):
    suite = Conformance()
    suite.device = "npu"
    suite.test_case(AscendBackend(), case)

    device = native.Device(_libraries.acl_library(), broken_library, 0)
    monkeypatch.setattr(_runtime, "_native_device", lambda index: device)
    stand_in.calls.clear()
    with pytest.raises(AssertionError, match="is wrong"):
        suite.test_case(AscendBackend(), case)
    assert kernel in [name.partition("<")[0] for name in stand_in.names()]
