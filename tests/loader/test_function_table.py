"""The C++ header, through a real nanobind module."""

import importlib
import sys
from pathlib import Path

import pytest
from loader.toolchain import compile_library, run

from bitlathe_core import LibrarySpec, load_library

SCALE = "API double foo_scale(double x, int factor) { return x * factor; }"
OPEN = "API int foo_open() { return 1; } API int foo_open_v2() { return 2; }"
TUNE = "API int foo_tune() { return 7; }"


@pytest.fixture(scope="module")
def vendor(tmp_path_factory):
    out, source = tmp_path_factory.mktemp("vendor"), Path(__file__).parent / "vendor_module"
    run("cmake", "-S", source, "-B", out, "-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}")
    run("cmake", "--build", out)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(out)
        return importlib.import_module("vendor")


@pytest.mark.parametrize(("optional", "tuned"), [(TUNE, 7), ("", -1)])
def test_typed_calls(optional, tuned, vendor, name, tmp_path):
    compile_library(tmp_path / f"lib{name}.so", SCALE + OPEN + optional)
    assert vendor.SYMBOLS == ["foo_scale", "foo_open_v2"]
    foo = vendor.bind(load_library(LibrarySpec(name, symbols=vendor.SYMBOLS, folders=[tmp_path])))
    assert (foo.scale(1.25, 3), foo.open(), foo.tune()) == (3.75, 2, tuned)


def test_a_missing_function_is_an_error(vendor, name, tmp_path):
    compile_library(tmp_path / f"lib{name}.so", SCALE)
    with pytest.raises(ValueError, match="no symbol 'foo_open_v2'"):
        vendor.bind(load_library(LibrarySpec(name, folders=[tmp_path])))
