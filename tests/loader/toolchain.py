"""Compiles the small libraries that the tests load, and runs Python in a fresh process."""

import ctypes
import os
import subprocess
import sys
import textwrap

# The system clears `zeros`, which follows the long table, so a file that is cut off does crash it.
SOURCE = """
#ifdef _WIN32
#define API extern "C" __declspec(dllexport)
#else
#define API extern "C"
#endif
int table[20000] = {1};
int zeros[100];
"""


def run(*command, **options):
    done = subprocess.run(
        [*map(os.fspath, command)], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stderr}"
    return done.stdout


def compile_library(path, code, *flags, compiler=("g++",)):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [*compiler, "-shared", "-fPIC", "-nostdlib", "-o", path, "-x", "c++", "-"]
    run(*command, "-x", "none", *flags, input=SOURCE + code)
    return path


def build(path, value=1, *flags, soname=None, **options):
    """An ELF library whose function `value` returns `value`, which may be any C++ expression."""
    code = f"API int helper(); API int value() {{ return {value}; }}"
    return compile_library(path, code, f"-Wl,-soname,{soname or path.name}", *flags, **options)


def build_helper(path, value=1, *flags):
    """A dependency for `build(..., "helper()", path)`."""
    code = f"API int helper() {{ return {value}; }}"
    return compile_library(path, code, f"-Wl,-soname,{path.name}", *flags)


def cut_off(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2])
    return path


def value_of(library):
    return ctypes.CFUNCTYPE(ctypes.c_int)(library.address("value"))()


def rejections(result):
    return {
        attempt.path: attempt.reason for attempt in result.attempts if attempt.outcome == "rejected"
    }


def install_wheel(site, name, *files, version="1.0"):
    """Writes the metadata that pip leaves for a wheel with those files."""
    info = site / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    rows = [f'"{os.path.relpath(file, site)}",,\n' for file in files]
    (info / "RECORD").write_text("".join(rows), "utf-8")


def python(code, *, cwd=None, **variables):
    environment = {**os.environ, **{key: os.fspath(value) for key, value in variables.items()}}
    return run(sys.executable, "-W", "error", "-c", textwrap.dedent(code), cwd=cwd, env=environment)


def load_in_fresh_process(arguments, **options):
    """Returns what `value` returns, or the error's message. A crash fails the test."""
    code = f"""
        import ctypes
        from bitlathe_core import LibraryNotFound, LibrarySpec, load_library
        try:
            library = load_library(LibrarySpec({arguments}))
            print("value", ctypes.CFUNCTYPE(ctypes.c_int)(library.address("value"))())
            print(*library.attempts, sep="\\n")
        except LibraryNotFound as error:
            print(error)
    """
    return python(code, **options)
