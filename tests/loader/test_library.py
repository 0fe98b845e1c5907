"""What callers get: the spec, the library and the error."""

import ctypes
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

import pytest
from loader.toolchain import build, build_helper, compile_library, python, value_of

from bitlathe_core import LibraryNotFound, LibrarySpec, load_library
from bitlathe_core.errors import BitlatheError


def test_threads_share_one_load(name, tmp_path):
    build(tmp_path / f"lib{name}.so")
    reads, barrier = [], threading.Barrier(8)

    def read_version(library):
        reads.append(library.path)
        return "1"

    def load(_):
        barrier.wait()
        return load_library(LibrarySpec(name, folders=[tmp_path], read_version=read_version))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(load, range(8)))) == 1
    assert len(reads) == 1


def test_a_child_forked_during_a_load_can_load(tmp_path):
    build(tmp_path / "libsample.so")
    code = """
        import os, signal, threading, warnings
        from bitlathe_core import LibrarySpec, load_library

        inside, finish = threading.Event(), threading.Event()
        def stall(library):
            inside.set()
            return finish.wait()
        slow = LibrarySpec("sample", read_version=stall)
        threading.Thread(target=load_library, args=[slow]).start()
        inside.wait()
        warnings.simplefilter("ignore")  # Python 3.12 warns of any fork beside a thread.
        if os.fork() == 0:
            signal.alarm(20)
            load_library(LibrarySpec("sample"))
            os._exit(0)
        print(os.wait()[1])
        finish.set()
    """
    assert python(code, LD_LIBRARY_PATH=tmp_path) == "0\n"


def test_it_stays_loaded_and_local(name, tmp_path):
    path = compile_library(tmp_path / f"lib{name}.so", f"API int {name}() {{ return 9; }}")
    address = load_library(LibrarySpec(name, folders=[tmp_path])).address(name)
    with pytest.raises(LibraryNotFound):  # Rejecting it for another spec must not unload it.
        load_library(LibrarySpec(name, symbols=["other"]))
    gc.collect()
    assert str(path) in Path("/proc/self/maps").read_text(errors="replace")
    assert ctypes.CFUNCTYPE(ctypes.c_int)(address)() == 9
    assert not hasattr(ctypes.CDLL(None), name)


def test_dependencies_load_first(name, tmp_path):
    helper = build_helper(tmp_path / "elsewhere" / f"libhelper{name}.so", 4)
    build(tmp_path / f"lib{name}.so", "helper()", helper)

    def spec(*folders):
        needed = LibrarySpec(f"helper{name}", folders=folders, fix="get the helper")
        return LibrarySpec(name, folders=[tmp_path], dependencies=[needed])

    with pytest.raises(LibraryNotFound, match=r"(?s)it needs helper.*get the helper") as caught:
        load_library(spec())
    assert not caught.value.absent
    assert value_of(load_library(spec(helper.parent))) == 4


def test_a_failure_lists_every_step_and_the_fix_and_is_not_remembered(name, tmp_path, monkeypatch):
    spec = LibrarySpec(name, env=["SAMPLE_PATH"], folders=[tmp_path], fix="pip install sample")
    with pytest.raises(BitlatheError) as caught:
        load_library(spec)
    message = str(caught.value)
    assert caught.value.absent
    for via in ("SAMPLE_PATH", "process", "wheel", "conda", "default", "system"):
        assert f"\n  [{via}] " in message
    assert f"lib{name}.so" in message.splitlines()[0]
    assert message.endswith("Fix: pip install sample, or add a good copy's folder to SAMPLE_PATH")
    monkeypatch.setenv("SAMPLE_PATH", str(build(tmp_path / "new" / f"lib{name}.so").parent))
    assert load_library(spec).found_via == "SAMPLE_PATH"


def test_pickles(name, tmp_path):
    build(tmp_path / f"lib{name}.so", 3)
    with pytest.raises(LibraryNotFound) as caught:
        load_library(LibrarySpec(name, symbols=["other"], folders=[tmp_path]))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.absent) == (str(caught.value), False)

    library = load_library(LibrarySpec(name, folders=[tmp_path]))
    code = f"""
        import ctypes, pickle
        library = pickle.loads({pickle.dumps(library)!r})
        print(ctypes.CFUNCTYPE(ctypes.c_int)(library.address("value"))())
    """
    assert python(code) == "3\n"


def test_symbols(name, tmp_path):
    build(tmp_path / f"lib{name}.so")
    library = load_library(LibrarySpec(name, folders=[tmp_path]))
    assert library.has("value")
    for symbol in ("other", "", "value\0more", "\udcff"):
        assert not library.has(symbol)
        with pytest.raises(ValueError, match="has no symbol"):
            library.address(symbol)
    with pytest.raises(TypeError, match="as a string"):
        library.address(b"value")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": 1}, TypeError, "name is 1"),
        ({"name": ""}, ValueError, "name is empty"),
        ({"filenames": "libfoo.so"}, TypeError, "filenames is 'libfoo.so'; pass a list"),
        ({"filenames": ["./libfoo.so"]}, ValueError, "has a folder in it"),
        ({"env": [None]}, TypeError, "list of str"),
        ({"env": [""]}, ValueError, "empty"),
        ({"symbols": ["a\0b"]}, ValueError, "NUL"),
        ({"folders": ["lib"]}, ValueError, "absolute"),
        ({"folders": Path("/lib")}, TypeError, "pass a list"),
        ({"dependencies": ["bar"]}, TypeError, "list of LibrarySpec"),
        ({"versions": ">=2"}, TypeError, "read_version is None"),
        ({"versions": "2", "read_version": str}, ValueError, "pass a range"),
    ],
)
def test_bad_specs(arguments, error, message):
    with pytest.raises(error, match=message):
        LibrarySpec(**{"name": "foo", **arguments})


def test_a_name_is_not_a_spec():
    with pytest.raises(TypeError, match="pass a LibrarySpec"):
        load_library("foo")


def test_importing_the_core_imports_none_of_its_parts():
    code = """
        import importlib, sys
        before = set(sys.modules)
        import bitlathe_core
        print(*set(sys.modules) - before)
    """
    assert python(code) == "bitlathe_core\n"


def test_loading_needs_no_torch_and_writes_nothing_to_a_read_only_home(tmp_path):
    build(tmp_path / "libsample.so")
    home = tmp_path / "home"
    home.mkdir(mode=0o555)
    code = """
        import sys
        from bitlathe_core import *
        load_library(LibrarySpec("sample"))
        print("torch" in sys.modules)
    """
    assert python(code, HOME=home, XDG_CACHE_HOME=home, LD_LIBRARY_PATH=tmp_path) == "False\n"
    assert not list(home.iterdir())  # Root could have written.


def test_the_real_cublaslt_is_found_in_its_wheel_with_no_variable():
    wheel = distribution("nvidia-cublas")
    code = """
        import ctypes
        from bitlathe_core import LibrarySpec, load_library
        library = load_library(LibrarySpec("cublasLt", symbols=["cublasLtMatmul"]))
        version = ctypes.CFUNCTYPE(ctypes.c_size_t)(library.address("cublasLtGetVersion"))()
        print(library.found_via, version // 10000, version // 100 % 100, library.path)
    """
    major, minor = wheel.version.split(".")[:2]
    path = wheel.locate_file(f"nvidia/cu{major}/lib/libcublasLt.so.{major}")
    assert python(code, LD_LIBRARY_PATH="") == f"wheel {major} {minor} {path}\n"


def test_torchs_own_library_is_taken_from_the_process():
    import torch

    files = ["libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"]
    library = load_library(LibrarySpec("torch_cpu", files, symbols=["torch_parallel_for"]))
    expected = ctypes.CDLL(Path(torch.__file__).parent / "lib" / files[0]).torch_parallel_for
    assert library.found_via == "process"
    assert library.address("torch_parallel_for") == ctypes.cast(expected, ctypes.c_void_p).value
