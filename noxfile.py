"""The project's tasks. `nox -l` lists them; arguments after `--` go to the tool that runs."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import nox

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "venv"

VENDORS = ("cuda", "cutedsl", "mps", "ascend", "arrayfire")
"""Each is an extra of the meta-package, and has a folder under tests/."""

SUITES = {
    **{name: f"The {name} wheel: on its device, or else on stand-ins." for name in VENDORS},
    "loader": "The loader, on real libraries for Linux, Windows and macOS.",
    "emulated": "The CPU kernels under the sanitizers and qemu, and the GPU kernels' host shim.",
    "peers": "The benchmarks, against the real llama.cpp.",
}
"""The folders under tests/ that need more, which their requirements.txt and apt.txt list."""

FOLDERS = {"emulated": ("emulated", "simt")}


def install(session: nox.Session, extra: str | None, *requirements: Path) -> None:
    """Builds and installs the wheels as a user would, with warnings as errors."""
    # Compiling all of torch's Python takes longer than compiling the part that gets imported.
    session.env.update(PYTHONDONTWRITEBYTECODE=None)
    files = [Path("tests/requirements.txt"), *filter(Path.exists, requirements)]
    session.install("--no-compile", *(f"--requirement={file}" for file in files))
    env = {"CMAKE_ARGS": "-DBITLATHE_WERROR=ON"}
    if shutil.which("ccache"):
        env["CMAKE_CXX_COMPILER_LAUNCHER"] = "ccache"
    session.install("--no-compile", f".[{extra}]" if extra else ".", env=env)


def folders(suite: str) -> list[str]:
    return [f"tests/{folder}" for folder in FOLDERS.get(suite, [suite])]


@nox.session
def tests(session: nox.Session) -> None:
    """All that needs only a C++ compiler. `-- --full` runs the whole conformance grid."""
    install(session, "models", Path("tests/requirements-main.txt"))
    ignored = (f"--ignore={folder}" for suite in SUITES for folder in folders(suite))
    session.run("pytest", *ignored, *session.posargs)


def add_suite(suite: str) -> None:
    def test(session: nox.Session) -> None:
        extra = suite if suite in VENDORS else "models" if suite == "peers" else None
        install(session, extra, Path("tests", suite, "requirements.txt"))
        session.run("pytest", *folders(suite), *session.posargs)

    test.__doc__ = SUITES[suite]
    nox.session(name=f"test-{suite}")(test)


for name in SUITES:
    add_suite(name)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, mypy on the source, and clang-format on C++."""
    session.install("--no-compile", "--requirement=tests/requirements-lint.txt")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    patterns = ("*.h", "*.cpp", "*.cu", "*.cuh")
    files = session.run("git", "ls-files", *patterns, silent=True, external=True) or ""
    session.run("clang-format", "--dry-run", "--Werror", *files.splitlines())
    sources = os.pathsep.join(map(str, Path("packages").glob("*/src")))
    session.run("mypy", env={"MYPYPATH": sources})


@nox.session
def bench(session: nox.Session) -> None:
    """`bitlathe bench`, beside every peer that PyPI has."""
    install(session, None, Path("tests/peers/requirements.txt"))
    session.run("bitlathe", "bench", *session.posargs)
