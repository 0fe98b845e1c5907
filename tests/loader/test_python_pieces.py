"""import_native and require_package."""

import sys
import sysconfig

import pytest
from loader.toolchain import compile_library, install_wheel, python

from bitlathe_core import require_package

MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native"};
PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
"""
IMPORT = """
    from bitlathe_core import import_native
    try:
        module = import_native("vendor")
        assert module is import_native("vendor")
        print(module.__file__)
    except ImportError as error:
        print(error)
"""
PLACES = [
    "packages/vendor/src",
    "packages/vendor/build/cp310-abi3-linux",
    "packages/vendor/cmake-out",
    "cmake-out",
]


@pytest.fixture(scope="module")
def place_module(tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "module.so"
    data = compile_library(path, MODULE, f"-I{sysconfig.get_path('include')}").read_bytes()

    def place(folder):
        (folder / "vendor").mkdir(parents=True, exist_ok=True)
        (folder / "vendor" / "_native.abi3.so").write_bytes(data)

    return place


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "checkout"
    (root / PLACES[0] / "vendor").mkdir(parents=True)
    (root / PLACES[0] / "vendor" / "__init__.py").touch()
    (root / "packages/vendor/CMakeLists.txt").touch()
    (root / "CMakeLists.txt").touch()
    return root


@pytest.mark.parametrize("first", range(len(PLACES)))
def test_the_package_then_build_then_cmake_out(first, checkout, place_module):
    for place in PLACES[first:]:
        place_module(checkout / place)
    output = python(IMPORT, PYTHONPATH=checkout / PLACES[0])
    assert output == f"{checkout / PLACES[first]}/vendor/_native.abi3.so\n"


def test_a_lazy_import_waits_for_the_first_attribute(checkout, place_module):
    program = """
        import sys
        from bitlathe_core import import_native
        module = import_native("vendor", lazy=True)
        assert "vendor._native" not in sys.modules
        try:
            print(module.__file__, hasattr(module, "nothing"))
        except ImportError as error:
            print(error)
    """
    assert "vendor._native is not built" in python(program, PYTHONPATH=checkout / PLACES[0])
    place_module(checkout / "cmake-out")
    output = python(program, PYTHONPATH=checkout / PLACES[0])
    assert output == f"{checkout}/cmake-out/vendor/_native.abi3.so False\n"


def test_a_missing_module_says_how_to_build_it(checkout, place_module, tmp_path):
    here = tmp_path / "here"
    place_module(here / "cmake-out")
    (here / "CMakeLists.txt").touch()
    output = python(IMPORT, cwd=here, PYTHONPATH=checkout / PLACES[0])
    assert f"\n  {checkout}/cmake-out/vendor\n" in output
    assert f"Fix: in {checkout}, run `cmake -S . -B cmake-out" in output


def test_an_installed_package_ignores_a_checkout_around_it(checkout, place_module):
    place_module(checkout / "cmake-out")
    (checkout / "site-packages" / "vendor").mkdir(parents=True)
    assert "Fix: reinstall" in python(IMPORT, PYTHONPATH=checkout / "site-packages")


def test_a_module_that_fails_to_load_is_not_called_missing(checkout):
    compile_library(checkout / "cmake-out" / "vendor" / "_native.abi3.so", "")
    assert "PyInit__native" in python(IMPORT, PYTHONPATH=checkout / PLACES[0])


def test_require_package_does_not_import(name, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    install_wheel(tmp_path, name, version="4.10.0rc1+cpu")
    monkeypatch.syspath_prepend(tmp_path)
    assert require_package(name, ">=4.9,<5", module=name) == "4.10.0rc1+cpu"
    assert name not in sys.modules

    with pytest.raises(ImportError, match=r'4\.10\.0rc1.* is installed.*install ".*>=5"') as caught:
        require_package(name, ">=5")
    assert not isinstance(caught.value, ModuleNotFoundError)
    with pytest.raises(ModuleNotFoundError):
        require_package(name, module=f"{name}_gone")


def test_require_package_errors():
    with pytest.raises(ModuleNotFoundError, match=r"no-such>=1 is needed.*Fix: ask around"):
        require_package("no-such", ">=1", fix="ask around")
    with pytest.raises(ValueError, match="pass a range"):
        require_package("pytest", "new")
    with pytest.raises(ValueError, match="top-level"):
        require_package("pytest", module="pytest.x")
