"""The backend in docs/writing-a-backend.md, installed from the files as they stand there."""

import re

import pytest
from choice.helpers import python
from docs.pages import blocks


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The folders of the example backend's source, and of its installed package."""
    source, installed = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for block in blocks("docs/writing-a-backend.md"):
        (source / block.file).write_text(block.code)
    options = "--no-deps", "--no-build-isolation", "--no-index", "--target", installed
    python("-m", "pip", "install", *options, source)
    (source / "bitlathe_tiny.py").unlink()
    return source, installed


def test_a_third_party_backend_is_chosen(tiny):
    script = """
import torch, bitlathe
x = torch.randn(5, 100)
for bits in (8, 4):
    w = bitlathe.quantize_weight(torch.randn(7, 100), bits=bits)
    expected = x @ w.dequantize().T
    torch.testing.assert_close(bitlathe.linear(x, w, exact=True), expected, rtol=1e-4, atol=1e-4)
    why = bitlathe.explain(bitlathe.linear, x, w)
    print(why.backend, why.declined)
"""
    lines = python("-W", "error", "-c", script, path=[tiny[1]]).stdout.splitlines()
    assert lines == ["tiny {}", "cpu {'tiny': '4 bits; it has a kernel for 8'}"]


def test_a_third_party_backend_passes_the_conformance_suite(tiny):
    source, installed = tiny
    done = python("-m", "pytest", "-q", source / "test_tiny.py", path=[installed])
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 300
