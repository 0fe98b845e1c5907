"""Installing and trying the manual's example backend, as it stands now or stood at a release."""

import re

from choice.helpers import python

_SCRIPT = """
import torch, bitlathe
x = torch.randn(5, 100)
for bits in (8, 4):
    w = bitlathe.quantize_weight(torch.randn(7, 100), bits=bits)
    expected = x @ w.dequantize().T
    torch.testing.assert_close(bitlathe.linear(x, w, exact=True), expected, rtol=1e-4, atol=1e-4)
    why = bitlathe.explain(bitlathe.linear, x, w)
    print(why.backend, why.declined)
"""


def install(source, target):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--target", target
    python("-m", "pip", "install", *options, source)
    (source / "bitlathe_tiny.py").unlink()
    return target


def assert_is_chosen(installed):
    lines = python("-W", "error", "-c", _SCRIPT, path=[installed]).stdout.splitlines()
    assert lines == ["tiny {}", "cpu {'tiny': '4 bits; it has a kernel for 8'}"], lines


def assert_conforms(source, installed):
    done = python("-m", "pytest", "-q", source / "test_tiny.py", path=[installed])
    passed, refused = map(int, re.search(r"(\d+) passed, (\d+) skipped", done.stdout).groups())
    assert passed + refused > 300, done.stdout
    assert passed - 2 == refused / 7, "it takes one width in eight, and two other tests pass"
