"""Copies that must be skipped, each with its reason."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from loader.toolchain import (
    build,
    build_helper,
    compile_library,
    cut_off,
    install_wheel,
    load_in_fresh_process,
    rejections,
    value_of,
)

from bitlathe_core import LibraryNotFound, LibrarySpec, load_library
from bitlathe_core._loader import systems
from bitlathe_core._loader.binary import Unusable, read_binary

OTHER_MACHINE = {"x86_64": "aarch64", "aarch64": "x86_64"}[os.uname().machine]


def build_for_another_machine(path):
    return build(path, compiler=[f"{OTHER_MACHINE}-linux-gnu-g++"])


def failure(spec):
    with pytest.raises(LibraryNotFound) as caught:
        load_library(spec)
    return caught.value


@pytest.mark.parametrize("by", ["name", "version"])
def test_two_majors_with_the_wrong_one_first(by, name, tmp_path, monkeypatch):
    wrong = build(tmp_path / "12" / f"lib{name}.so.12", 12)
    build(tmp_path / "13" / f"lib{name}.so.13", 13)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path / '12'}:{tmp_path / '13'}")
    if by == "name":
        spec = LibrarySpec(name, [f"lib{name}.so.13"])
    else:
        files = [wrong.name, f"lib{name}.so.13"]
        spec = LibrarySpec(name, files, read_version=value_of, versions="==13.*")
    library = load_library(spec)
    assert value_of(library) == 13
    assert list(rejections(library)) == [wrong]
    assert "version" in rejections(library)[wrong]


def test_a_wheel_beats_an_old_copy_on_the_library_path(tmp_path):
    build(tmp_path / "old" / "libsample.so.1", 1)
    good = build(tmp_path / "site" / "vendor" / "lib" / "libsample.so.1", 2)
    install_wheel(tmp_path / "site", "vendor", good)
    output = load_in_fresh_process(
        "'sample'", LD_LIBRARY_PATH=tmp_path / "old", PYTHONPATH=tmp_path / "site"
    )
    assert output.startswith("value 2")
    assert f"[wheel] {good}: loaded" in output


def test_an_old_copy_leaves_nothing_behind_for_the_good_one_to_bind_to(name, tmp_path):
    for version in (1, 2):
        helper = build_helper(tmp_path / str(version) / f"libhelper{name}.so", version)
        build(helper.parent / f"lib{name}.so", "helper()", helper, "-Wl,-rpath,$ORIGIN")
    folders = [tmp_path / "1", tmp_path / "2"]
    library = load_library(
        LibrarySpec(name, folders=folders, read_version=value_of, versions=">=2")
    )
    assert (library.version, value_of(library)) == ("2", 2)
    assert rejections(library) == {
        tmp_path / "1" / f"lib{name}.so": "its version is 1, and >=2 is needed"
    }


def test_a_version_that_cannot_be_read(name, tmp_path):
    build(tmp_path / f"lib{name}.so")
    spec = LibrarySpec(name, folders=[tmp_path], read_version=lambda found: found.address("none"))
    assert "its version cannot be read" in str(failure(spec))


def test_a_missing_dependency_is_named(name, tmp_path):
    helper = build_helper(tmp_path / "libgone.so.3")
    path = build(tmp_path / f"lib{name}.so", "helper()", helper)
    helper.unlink()
    error = failure(LibrarySpec(name, folders=[tmp_path]))
    assert not error.absent
    assert "libgone.so.3" in rejections(error)[path]


def test_an_undefined_import_fails_now_and_not_at_the_first_call(name, tmp_path):
    build(tmp_path / f"lib{name}.so", "helper()")
    assert "undefined symbol: helper" in str(failure(LibrarySpec(name, folders=[tmp_path])))


def test_a_newer_glibcxx_is_named(name, tmp_path):
    script = tmp_path / "versions"
    script.write_text("GLIBCXX_3.4.99 { global: helper; };")
    future = build_helper(tmp_path / "new" / "libstdc++.so.6", 1, f"-Wl,--version-script={script}")
    path = build(tmp_path / f"lib{name}.so", "helper()", future)
    error = failure(LibrarySpec(name, folders=[tmp_path]))
    assert not error.absent
    assert "GLIBCXX_3.4.99" in rejections(error)[path]


def zero_the_rest(path):
    data = path.read_bytes()
    path.write_bytes(data[:2048].ljust(len(data), b"\0"))


BAD = {
    "architecture": (build_for_another_machine, "another architecture"),
    "cut off": (lambda path: cut_off(build(path)), "truncated"),
    "empty": (lambda path: path.touch(), "truncated"),
    "zeros": (lambda path: zero_the_rest(build(path)), "damaged"),
    "text": (lambda path: path.write_text("INPUT(libother.so.1)"), "not a shared library"),
    "windows": (lambda path: path.write_bytes(b"MZ" + bytes(99)), "another operating system"),
    "folder": (lambda path: path.mkdir(), "not a file"),
    "pipe": (os.mkfifo, "not a file"),
    "dead link": (lambda path: path.symlink_to("nowhere"), "broken link"),
    "link loop": (lambda path: path.symlink_to(path), "broken link"),
    "symbols": (lambda path: compile_library(path, ""), "lacks the symbols value"),
}


@pytest.mark.parametrize("variable", ["SAMPLE_PATH", "LD_LIBRARY_PATH"])
@pytest.mark.parametrize("fault", BAD)
def test_a_bad_copy_ahead_of_a_good_one(fault, variable, tmp_path):
    make, reason = BAD[fault]
    bad = tmp_path / "bad" / "libsample.so"
    bad.parent.mkdir()
    make(bad)
    good = build(tmp_path / "good" / "libsample.so", 42)
    output = load_in_fresh_process(
        "'sample', env=['SAMPLE_PATH'], symbols=['value']",
        **{variable: f"{bad.parent}:{good.parent}"},
    )
    assert output.startswith("value 42")
    assert any(f"{bad}: rejected" in line and reason in line for line in output.splitlines())


def test_the_cut_off_sample_does_kill_a_plain_dlopen(tmp_path):
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
    path = cut_off(build(tmp_path / "libsample.so"))
    done = subprocess.run([sys.executable, "-c", code, path], cwd=tmp_path, capture_output=True)
    assert done.returncode == -signal.SIGBUS


@pytest.mark.parametrize("via", ["runpath", "rpath", "LD_LIBRARY_PATH"])
def test_a_cut_off_dependency_of_a_dependency(via, tmp_path):
    flags = {
        "runpath": ["-Wl,--enable-new-dtags,-rpath,$ORIGIN/../deps"],
        "rpath": ["-Wl,--disable-new-dtags,-rpath,${ORIGIN}/../deps"],
    }.get(via, [])
    inner = compile_library(tmp_path / "deps" / "libinner.so", "", "-Wl,-soname,libinner.so")
    own_flags = flags if via == "runpath" else []  # An rpath is inherited, and a runpath is not.
    helper = build_helper(
        inner.with_name("libhelper.so"), 6, "-Wl,--no-as-needed", inner, *own_flags
    )
    build(tmp_path / "sdk" / "libsample.so", "helper()", helper, *flags)
    variables = {"SAMPLE_PATH": tmp_path / "sdk", **({} if flags else {via: inner.parent})}
    arguments = "'sample', env=['SAMPLE_PATH']"
    assert load_in_fresh_process(arguments, **variables).startswith("value 6")
    cut_off(inner)
    assert "libinner.so is unusable: it is truncated" in load_in_fresh_process(
        arguments, **variables
    )


def test_a_dependency_for_another_machine_is_passed_over(tmp_path):
    build_for_another_machine(tmp_path / "other" / "libhelper.so")
    build(tmp_path / "libsample.so", "helper()", build_helper(tmp_path / "libhelper.so", 8))
    output = load_in_fresh_process("'sample'", LD_LIBRARY_PATH=f"{tmp_path / 'other'}:{tmp_path}")
    assert output.startswith("value 8")


def test_every_cut_is_seen(tmp_path):
    path = build(tmp_path / "libsample.so")
    for size in range(path.stat().st_size - 1, -1, -97):
        os.truncate(path, size)
        with pytest.raises(Unusable, match="truncated"):
            read_binary(path)


def test_a_damaged_header_gives_a_reason_and_no_other_error(tmp_path):
    path = build(tmp_path / "libsample.so")
    whole, generator, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(500):
        data = bytearray(whole)
        for _ in range(8):
            data[generator.randrange(4, 512)] = generator.choice([0, 1, 2, 128, 255])
        path.write_bytes(data)
        try:
            read_binary(path)
        except Unusable:
            refused += 1
    assert refused > 100


def test_no_library_of_this_system_is_taken_for_damaged():
    for path in systems.linker_cache():
        try:
            read_binary(Path(path))
        except Unusable as error:
            reason = str(error)
            assert "another architecture" in reason or "broken link" in reason, path
