"""The macOS search, on a fake folder tree of real Mach-O files. Nothing here runs them."""

import os
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from loader.toolchain import install_wheel, rejections, run

from bitlathe_core import LibraryNotFound, LibrarySpec, load_library
from bitlathe_core._loader import systems

ZIG = [sys.executable, "-m", "ziglang"]
CSRC = Path(__file__).parents[2] / "packages" / "core-loader" / "csrc"


@pytest.fixture(scope="module")
def dylibs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("macho")
    (folder / "a.c").write_text("int table[20000] = {1};")
    for machine in ("aarch64", "x86_64"):
        flags = [
            "-target",
            f"{machine}-macos",
            "-dynamic",
            "-fno-compiler-rt",
            "-O",
            "ReleaseSmall",
        ]
        flags += ["-install_name", "@rpath/libdeclared.2.dylib", f"-femit-bin={machine}"]
        run(*ZIG, "build-lib", *flags, "a.c", cwd=folder)
    return SimpleNamespace(
        arm=(folder / "aarch64").read_bytes(), intel=(folder / "x86_64").read_bytes()
    )


@pytest.fixture
def dyld(monkeypatch, tmp_path):
    """Stands in for bitlathe_core._native on Apple silicon. It records what is opened."""

    def open_library(path, dll_folders):
        if not os.access(path, os.F_OK) and path != b"/usr/lib/libcached.dylib":
            raise OSError("no such file, not in dyld cache")
        loaded.append(path)

    loaded = []
    native = SimpleNamespace(open=open_library, loaded_paths=lambda: loaded, __spec__=object())
    monkeypatch.setitem(sys.modules, "bitlathe_core._native", native)
    monkeypatch.setattr(systems, "current", lambda: systems.MACOS)
    monkeypatch.setattr(systems, "architecture", lambda: "arm64")
    monkeypatch.setattr(
        systems, "folders", lambda: [f"{tmp_path}{f}" for f in systems.MACOS.folders]
    )
    return loaded


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def universal(*slices, wide=False):
    """Joins thin files, as <mach-o/fat.h> lays them out."""
    header, body = struct.pack(">II", 0xCAFEBABF if wide else 0xCAFEBABE, len(slices)), b""
    for data in slices:
        body += bytes(-len(body) % 2**14)
        fields = (*struct.unpack_from("<II", data, 4), 2**14 + len(body), len(data), 14)
        header += struct.pack(">IIQQI4x" if wide else ">IIIII", *fields)
        body += data
    return header.ljust(2**14, b"\0") + body


@pytest.mark.parametrize(
    ("folder", "via"),
    [
        ("sdk/lib", "SAMPLE_PATH"),
        ("site/vendor/.dylibs", "wheel"),
        ("conda/lib", "conda"),
        ("dyld", "system"),
        ("fallback", "system"),
        ("opt/homebrew/lib", "system"),
        ("usr/local/lib", "system"),
    ],
)
def test_the_usual_places(folder, via, dyld, dylibs, name, tmp_path, monkeypatch):
    path = write(tmp_path / folder / f"lib{name}.10.dylib", dylibs.arm)
    write(tmp_path / folder / f"lib{name}.9.dylib", dylibs.arm)
    if via == "wheel":
        install_wheel(tmp_path / "site", "vendor", path)
        monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("SAMPLE_PATH", str(tmp_path / "sdk"))
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    monkeypatch.setenv("DYLD_LIBRARY_PATH", str(tmp_path / "dyld"))
    monkeypatch.setenv("DYLD_FALLBACK_LIBRARY_PATH", str(tmp_path / "fallback"))
    library = load_library(LibrarySpec(name, env=["SAMPLE_PATH"]))
    assert (library.found_via, library.path, dyld) == (via, path, [os.fsencode(path)])


@pytest.mark.parametrize("wide", [False, True])
def test_bad_copies_are_never_opened(wide, dyld, dylibs, name, tmp_path):
    both = universal(dylibs.intel, dylibs.arm, wide=wide)
    copies = [
        (dylibs.intel, "another architecture: x86_64, and this process is arm64"),
        (universal(dylibs.intel, wide=wide), "another architecture"),
        (dylibs.arm[:-1], "truncated"),
        (both[:-1], "truncated"),
        (b"\xca\xfe\xba\xbe\0\0\0\x41", "not a shared library"),
        (b"\x7fELF", "another operating system"),
        (both, None),
    ]
    paths = [write(tmp_path / str(i) / f"lib{name}.dylib", c[0]) for i, c in enumerate(copies)]
    library = load_library(LibrarySpec(name, folders=[path.parent for path in paths]))
    assert dyld == [os.fsencode(paths[-1])]
    for path, (_, reason) in zip(paths[:-1], copies[:-1], strict=True):
        assert reason in rejections(library)[path]


def test_a_loaded_copy_is_known_by_its_install_name(dyld, dylibs, tmp_path):
    path = write(tmp_path / "libdeclared.2.4.1.dylib", dylibs.arm)
    dyld.append(os.fsencode(path))
    library = load_library(LibrarySpec("declared", ["libdeclared.2.dylib"]))
    assert (library.found_via, library.path) == ("process", path)


def test_the_report_is_true_when_dyld_would_swap_the_file(
    dyld, dylibs, name, tmp_path, monkeypatch
):
    asked, swapped = (write(tmp_path / f / f"lib{name}.dylib", dylibs.arm) for f in "ab")
    monkeypatch.setenv("DYLD_LIBRARY_PATH", str(swapped.parent))
    library = load_library(LibrarySpec(name, folders=[asked.parent]))
    assert library.path == swapped
    assert "unset DYLD_LIBRARY_PATH" in rejections(library)[asked]


def test_system_libraries_have_no_files(dyld, name):
    assert load_library(LibrarySpec("cached")).path == Path("/usr/lib/libcached.dylib")
    with pytest.raises(LibraryNotFound) as caught:
        load_library(LibrarySpec(name))
    assert caught.value.absent


def test_the_macos_code_compiles(tmp_path):
    flags = ["-target", "aarch64-macos", "-std=c++20", "-Wall", "-Wextra", "-Werror"]
    run(*ZIG, "c++", *flags, "-c", CSRC / "system_posix.cpp", "-o", tmp_path / "system.o")
    assert b"__dyld_get_image_name" in (tmp_path / "system.o").read_bytes()
