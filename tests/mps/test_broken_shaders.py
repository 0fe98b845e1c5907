"""Each shader is broken on purpose, to see the conformance suite fail."""

import re

import pytest
import torch
from mps.stand_in.library import MetalKernel
from simt.program import KernelError

from bitlathe_core.errors import BitlatheError
from bitlathe_core.testing import Conformance
from bitlathe_core.testing._weight_cases import DequantizeCase, EmbeddingCase, LinearCase
from bitlathe_mps import _compiler

WEIGHT = 3, 48, (17, 600), torch.float32, torch.float16
FEW, MANY = (LinearCase(*WEIGHT, rows, True, True, "lossless") for rows in (5, 17))
WRONG, OVERRUN = (AssertionError, "is wrong in"), (KernelError, "heap-buffer-overflow")


@pytest.fixture
def sabotage(monkeypatch):
    def sabotage(pattern, replacement):
        read = _compiler.read
        monkeypatch.setattr(
            _compiler, "read", lambda name: re.sub(pattern, replacement, read(name))
        )

    _compiler.compiled.cache_clear()
    monkeypatch.setattr(_compiler, "_library", _compiler._library.__wrapped__)
    yield sabotage
    _compiler.compiled.cache_clear()


@pytest.mark.parametrize(
    ("case", "pattern", "replacement", "failure"),
    [
        (FEW, r"shift \+ kBits > 16", "shift + kBits > 17", WRONG),
        (FEW, r"at.span_in_group >= ", "at.span_in_group > ", WRONG),
        (FEW, r"level < team_log2", "level + 1 < team_log2", WRONG),
        (FEW, r"byte \+ 1 < end", "byte < end", OVERRUN),
        (FEW, r"const device ushort\*", "const thread ushort*", (BitlatheError, "__private")),
        (MANY, r"threadgroup_barrier.*have been used", "", WRONG),
        (MANY, r"threadgroup_barrier.*are complete", "", WRONG),
        (MANY, r"simdgroup_barrier.*has been read", "", WRONG),
        (MANY, r"output \* 8 \+ row", "row * 8 + output", WRONG),
        (MANY, r"results\[4 \* 64\]", "results[4 * 64 - 1]", OVERRUN),
        (MANY, r"row >= uint\(sizes.rows\) \|\| ", "", OVERRUN),
        (DequantizeCase(*WEIGHT), r"if \(is_in_row\(first_input \+ i, sizes\)\) ", "", OVERRUN),
        (EmbeddingCase(*WEIGHT, 3), r"indices\[position.y\]", "indices[0]", WRONG),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_suite_notices(backend, sabotage, case, pattern, replacement, failure):
    sabotage(pattern, replacement)
    with pytest.raises(failure[0], match=failure[1]):
        Conformance().test_case(backend, case)


@pytest.mark.parametrize("backwards", [False, True])
def test_the_same_cases_pass_when_nothing_is_broken(backend, monkeypatch, backwards):
    monkeypatch.setattr(MetalKernel, "backwards", backwards)
    for case in FEW, MANY, DequantizeCase(*WEIGHT), EmbeddingCase(*WEIGHT, 3):
        Conformance().test_case(backend, case)
