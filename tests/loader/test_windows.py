"""The Windows search on real DLLs. The C++ that ships loads them, in a process under wine."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from loader.toolchain import compile_library, cut_off, install_wheel, rejections, run

from bitlathe_core import LibraryNotFound, LibrarySpec, load_library
from bitlathe_core._loader import systems

MINGW = "x86_64-w64-mingw32-g++"
CSRC = Path(__file__).parents[2] / "packages" / "core-loader" / "csrc"


class WineProcess:
    """Stands in for bitlathe_core._native. To wine, the root folder is the drive Z."""

    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def ask(self, *words):
        print(*words, sep="\t", file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, "the process under wine has ended"
        if answer.startswith("!"):
            raise OSError(answer[1:].strip())
        return answer.strip()

    def open(self, path, dll_folders):
        handle = self.ask("open", *(f"Z:{item.decode()}" for item in [path, *dll_folders]))
        return SimpleNamespace(
            address=lambda symbol: int(self.ask("address", handle, symbol.decode())),
            close=lambda: self.ask("close", handle),
        )

    def loaded_paths(self):
        paths = self.ask("loaded_paths").replace("\\", "/").split("\t")
        return [path.removeprefix("Z:").encode() for path in paths]

    def value_of(self, library):
        return int(self.ask("call", library.address("value")))


@pytest.fixture(scope="module")
def wine_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wine")
    sources = [Path(__file__).parent / "windows_shell.cpp", CSRC / "system_windows.cpp"]
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-static", f"-I{CSRC}"]
    run(MINGW, *flags, *sources, "-o", folder / "shell.exe")
    current = folder / "current"
    current.mkdir()
    environment = {
        **os.environ,
        "LC_ALL": "C.UTF-8",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
        "WINEPREFIX": str(folder / "prefix"),
    }
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    command = ["wine", folder / "shell.exe"]
    with subprocess.Popen(command, cwd=current, env=environment, **options) as process:
        yield WineProcess(process, current)
    run("wineserver", "--wait", env=environment)
    shutil.rmtree(folder / "prefix")  # Hundreds of megabytes.


@pytest.fixture
def wine(wine_process, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "bitlathe_core._native", wine_process)
    monkeypatch.setattr(systems, "current", lambda: systems.WINDOWS)
    monkeypatch.setattr(systems, "architecture", lambda: "x86_64")
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path / "Windows"))
    wine_process.__spec__ = SimpleNamespace()
    return wine_process


def dll(path, value=1, *flags, function="value"):
    code = f"API int {function}() {{ return {value}; }}"
    if "helper" in str(value):
        code = 'extern "C" int helper();' + code
    return compile_library(path, code, "-s", "-Wl,-e,0", *flags, compiler=[MINGW])


@pytest.mark.parametrize("subfolder", ["bin", "bin/x64"])
def test_a_versioned_name_in_any_case_in_a_non_ascii_folder(
    subfolder, wine, name, tmp_path, monkeypatch
):
    root = tmp_path / "Программы 库 🙂"
    path = dll(root / subfolder / f"{name.upper()}64_13.DLL", 13)
    other = dll(root / subfolder / f"{name}64_12.dll", 12)
    monkeypatch.setenv("SAMPLE_PATH", f'"{root}"')
    files = [f"lib{name}.so.13", f"{name}64_13.dll"]
    library = load_library(LibrarySpec(name, files, ["SAMPLE_PATH"], ["value"]))
    assert (library.path, wine.value_of(library)) == (path, 13)
    assert list(rejections(library)) == [other]
    again = load_library(LibrarySpec(name, files))
    assert (again.found_via, again.path) == ("process", path)


@pytest.mark.parametrize("via", ["wheel", "conda", "System32", "PATH"])
def test_the_usual_places(via, wine, name, tmp_path, monkeypatch):
    folders = {"conda": "Library/bin", "System32": "Windows/System32"}
    path = dll(tmp_path / folders.get(via, "other") / f"{name}.dll", 5)
    if via == "wheel":
        install_wheel(tmp_path, "sample", path)
        monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    monkeypatch.setenv("PATH", str(path.parent) if via == "PATH" else "")
    library = load_library(LibrarySpec(name))
    assert library.found_via == (via if via in ("wheel", "conda") else "system")
    assert wine.value_of(library) == 5


@pytest.mark.parametrize("folder", ["lib", "bin"])
def test_a_dependency_in_the_same_installation(folder, wine, name, tmp_path):
    helper = dll(tmp_path / folder / f"helper{name}.dll", 6, function="helper")
    dll(tmp_path / "lib" / f"{name}.dll", "helper()", helper)
    assert wine.value_of(load_library(LibrarySpec(name, folders=[tmp_path]))) == 6


def test_a_dependency_is_not_taken_from_the_current_folder_but_named(wine, name, tmp_path):
    helper = dll(wine.folder / f"helper{name}.dll", 6, function="helper")
    path = dll(tmp_path / f"{name}.dll", "helper()", helper)
    with pytest.raises(LibraryNotFound) as caught:
        load_library(LibrarySpec(name, folders=[tmp_path]))
    assert rejections(caught.value)[path].endswith(f"(Windows error 126); missing: {helper.name}")

    needed = LibrarySpec(helper.stem, folders=[helper.parent])
    library = load_library(LibrarySpec(name, folders=[tmp_path], dependencies=[needed]))
    assert wine.value_of(library) == 6


def test_empty_elements_of_path_are_not_the_current_folder(wine, name, tmp_path, monkeypatch):
    dll(tmp_path / f"{name}.dll")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join(["", ".", '""', ""]))
    with pytest.raises(LibraryNotFound) as caught:
        load_library(LibrarySpec(name))
    assert caught.value.absent


def test_bad_copies_ahead_of_a_good_one(wine, name, tmp_path):
    paths = [dll(tmp_path / str(value) / f"{name}.dll", value) for value in range(4)]
    data = bytearray(paths[0].read_bytes())
    struct.pack_into("<H", data, data.index(b"PE\0\0") + 4, 0xAA64)  # mingw has no ARM target.
    paths[0].write_bytes(data)
    cut_off(paths[1])
    folders = [path.parent for path in paths]
    spec = LibrarySpec(name, folders=folders, read_version=wine.value_of, versions=">=3")
    library = load_library(spec)
    assert wine.value_of(library) == 3
    reasons = rejections(library)
    for path, reason in zip(
        paths, ["architecture: arm64", "truncated", "version is 2"], strict=False
    ):
        assert reason in reasons[path]
    assert os.fsencode(paths[2]) not in wine.loaded_paths()


def test_error_dialogs_are_off_while_loading_only(wine, name, tmp_path):
    code = """
        #include <windows.h>
        static int mode;
        extern "C" BOOL entry(void*, DWORD, void*) { mode = GetThreadErrorMode(); return TRUE; }
        API int value() { return mode; }
    """
    compile_library(tmp_path / f"{name}.dll", code, "-Wl,-e,entry", "-lkernel32", compiler=[MINGW])
    no_dialogs = 0x0001 | 0x8000  # SEM_FAILCRITICALERRORS and SEM_NOOPENFILEERRORBOX
    assert wine.value_of(load_library(LibrarySpec(name, folders=[tmp_path]))) == no_dialogs
    assert wine.ask("error_mode") == "0"
