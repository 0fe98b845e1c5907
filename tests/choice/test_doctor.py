"""`bitlathe doctor`, and backends whose real compiled libraries are good, bad or missing."""

import json
import subprocess
import sys

import pytest
import torch
from choice.helpers import python, run_linear, status

from bitlathe._doctor import examine, render

LOADS_A_LIBRARY = """
def probe(self):
    self.library = load_library(LibrarySpec(
        "{name}", filenames=["lib{name}.so"], env=["FIRST_PATH", "SECOND_PATH"], symbols=["answer"],
        fix="apt install {name}",
    ))
def libraries(self):
    return [self.library]
"""
DOCTOR = "-c", "from bitlathe._cli import main; main()", "doctor"
needs_elf = pytest.mark.skipif(sys.platform != "linux", reason="it builds Linux libraries")


def compile_library(path, source, *flags):
    path.parent.mkdir(exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-o", path, "-x", "c", "-", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def section(report, name):
    return next(backend for backend in report["backends"] if backend["name"] == name)


@needs_elf
def test_a_library_that_lacks_a_dependency_makes_its_backend_broken(site, monkeypatch):
    folder = site.folder / "vendor"
    helper = compile_library(folder / "libgone.so", "int help(void) { return 1; }")
    source = "int help(void); int answer(void) { return help(); }"
    compile_library(folder / "libneedy.so", source, f"-L{folder}", "-lgone")
    helper.unlink()
    monkeypatch.setenv("FIRST_PATH", str(folder))
    site.install("needy", LOADS_A_LIBRARY.format(name="needy"))
    site.install("good", "priority = 1")

    assert run_linear().backend == "good"
    assert status("needy").state == "broken"
    assert "libgone.so" in status("needy").reason
    report = examine()
    assert section(report, "needy")["fix"].startswith("apt install needy")
    assert "libgone.so" in render(report)


def test_a_missing_library_makes_its_backend_absent(site):
    site.install("nowhere", LOADS_A_LIBRARY.format(name="nowhere"))
    assert status("nowhere").state == "absent"
    assert "fix: apt install nowhere" in render(examine())


@needs_elf
def test_the_report_shows_the_file_that_won_and_the_one_rejected(site, monkeypatch):
    bad = compile_library(site.folder / "first/libpicky.so", "int other;")
    good = compile_library(site.folder / "second/libpicky.so", "int answer(void) { return 1; }")
    monkeypatch.setenv("FIRST_PATH", str(bad.parent))
    monkeypatch.setenv("SECOND_PATH", str(good.parent))
    site.install("picky", LOADS_A_LIBRARY.format(name="picky"))

    report = json.loads(json.dumps(examine()))
    [library] = section(report, "picky")["libraries"]
    assert (library["path"], library["found_via"]) == (str(good), "SECOND_PATH")
    assert [a["path"] for a in library["attempts"] if a["outcome"] == "rejected"] == [str(bad)]
    assert f"{good}, found via SECOND_PATH" in render(report)
    assert f"{bad}: rejected" in render(report)


@pytest.mark.parametrize("method", ["details", "libraries"])
def test_a_backend_that_cannot_describe_itself_is_still_reported(site, method):
    site.install("mute", f"def {method}(self): raise OSError('no answer')")
    assert section(examine(), "mute")["details"] == {"error": "OSError: no answer"}


def test_the_command_reports_on_a_broken_installation(site):
    site.install("bad", preamble="print('noise'); raise SystemExit('caf\\xe9')")
    options = {"path": [site.folder], "BITLATHE_DISABLE": "typo", "PYTHONIOENCODING": "ascii"}
    report = json.loads(python(*DOCTOR, "--json", **options).stdout)
    assert report["versions"]["torch"] == torch.__version__
    assert report["environment"] == {"BITLATHE_DISABLE": "typo"}
    assert "'typo'" in report["problems"][0]
    assert section(report, "bad")["state"] == "broken"
    assert "plugin_bad" in section(report, "bad")["fix"]
    cpu = section(report, "cpu")
    assert cpu["state"] == "ready"
    assert cpu["self_test_calls"]["cpu"] > 0

    text = python(*DOCTOR, **options).stdout
    assert "bad: broken" in text
    assert "SystemExit: caf\\xe9" in text
    assert f"instruction set: {cpu['details']['instruction set']}" in text
