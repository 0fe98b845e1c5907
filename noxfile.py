"""The project's tasks. `nox -l` lists them; arguments after `--` go to the tool that runs.

Sessions install bitlathe from this checkout, or from the wheels in the folder BITLATHE_WHEELS.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import nox

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "venv"
nox.options.error_on_missing_interpreters = True

VENDORS = json.loads(Path("matrix.json").read_text(encoding="utf-8"))["vendors"]
PACKAGES = {
    "bitlathe_core": "./packages/core-loader",
    "bitlathe_cpu": "./packages/cpu",
    **{f"bitlathe_{name}": f"./packages/{vendor['folder']}" for name, vendor in VENDORS.items()},
    "bitlathe": ".",
}

SUITES = {
    **{name: f"The {name} wheel: on its device, or else on stand-ins." for name in VENDORS},
    "loader": "The loader, on real libraries for Linux, Windows and macOS.",
    "emulated": "The CPU kernels under the sanitizers and qemu, and the GPU kernels' host shim.",
    "wheels": "What the wheels hold, and each way to install them. Run `wheels` first.",
    "clients": "The server, with real agent libraries, chat templates and an evaluation harness.",
    "peers": "The benchmarks, against the real llama.cpp.",
}
"""The folders under tests/ that need more, which their requirements.txt and apt.txt list."""

FOLDERS = {"emulated": ("emulated", "simt")}
TORCH, OLDEST_TORCH = "2.13.0", "2.10.0"


def build_settings() -> dict[str, str]:
    settings = {"CMAKE_ARGS": "-DBITLATHE_WERROR=ON"}
    if shutil.which("ccache"):
        settings["CMAKE_CXX_COMPILER_LAUNCHER"] = "ccache"
    return settings


def share_torch(session: nox.Session, version: str) -> None:
    """Lends the session one copy of torch that all share, since it can be gigabytes."""
    # Compiling all of torch's Python takes longer than compiling the part that gets imported.
    session.env.update(PYTHONDONTWRITEBYTECODE=None)
    query = "import sysconfig as s; print(s.get_python_version(), s.get_path('purelib'), sep='\\n')"
    answer = session.run_install("python", "-c", query, silent=True)
    if not isinstance(answer, str):
        return  # nox was told to install nothing
    python, site = answer.splitlines()
    shared = session.cache_dir.resolve() / f"torch-{version}-python{python}"
    if not shared.exists():
        with tempfile.TemporaryDirectory(dir=shared.parent) as folder:
            whole = Path(folder, "torch")
            session.install("--no-compile", f"--target={whole}", f"torch=={version}")
            with suppress(OSError):  # another session was quicker
                whole.rename(shared)
    Path(site, "shared-torch.pth").write_text(f"{shared}\n", encoding="utf-8")


def install(
    session: nox.Session,
    requirements: str,
    *,
    vendors: Iterable[str] = (),
    models: bool = False,
    torch: str | None = TORCH,
    wheels: str | None = os.environ.get("BITLATHE_WHEELS"),
) -> None:
    """Installs bitlathe as a user would. Vendors go by path, since their extras have markers.

    Without a version of torch, it takes the newest.
    """
    if torch:
        share_torch(session, torch)
    files = filter(Path.exists, map(Path, ["tests/requirements.txt", requirements]))
    wanted = f"torch=={torch}" if torch else "torch"
    session.install("--no-compile", wanted, *(f"--requirement={file}" for file in files))
    names = [*(f"bitlathe_{vendor}" for vendor in vendors), "bitlathe"]
    if wheels:
        names = ["bitlathe_core", "bitlathe_cpu", *names]
    *others, meta = (
        wheel_of(session, name, wheels) if wheels else PACKAGES[name] for name in names
    )
    session.install("--no-compile", *others, meta + "[models]" * models, env=build_settings())


def wheel_of(session: nox.Session, name: str, folder: str) -> str:
    found = list(Path(folder).glob(f"{name}-*.whl"))
    if len(found) != 1:
        session.error(f"{folder} has {len(found)} wheels of {name}, not one; run `nox -s wheels`")
    return str(found[0])


def folders(suite: str) -> list[str]:
    return [f"tests/{folder}" for folder in FOLDERS.get(suite, [suite])]


def run_main_suite(session: nox.Session, torch: str | None) -> None:
    install(session, "tests/requirements-main.txt", models=True, torch=torch)
    ignored = (f"--ignore={folder}" for suite in SUITES for folder in folders(suite))
    session.run("pytest", *ignored, *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """All that needs only a C++ compiler. `-- --full` runs the whole conformance grid."""
    run_main_suite(session, TORCH)


@nox.session(name="test-oldest", python="3.10")
def oldest(session: nox.Session) -> None:
    """The same as `tests`, on the oldest Python and torch that bitlathe supports."""
    run_main_suite(session, OLDEST_TORCH)


@nox.session(name="test-newest")
def newest(session: nox.Session) -> None:
    """The same as `tests`, on the newest torch and transformers."""
    run_main_suite(session, None)


def add_suite(suite: str) -> None:
    def test(session: nox.Session) -> None:
        requirements = f"tests/{suite}/requirements.txt"
        if suite == "wheels":
            wheels = session.env["BITLATHE_WHEELS"] = os.environ.get("BITLATHE_WHEELS", "dist")
            session.env.update(build_settings())
            install(session, requirements, vendors=VENDORS, models=True, wheels=wheels)
        else:
            if suite == "peers" and platform.machine() == "x86_64":  # see benchmarks/README.md
                session.env["CMAKE_ARGS"] = "-DCMAKE_CXX_FLAGS=-mno-amx-int8"
            models = suite in ("clients", "cuda", "peers") or "--on-device" in session.posargs
            install(session, requirements, vendors={suite} & {*VENDORS}, models=models)
        arguments = [argument for argument in session.posargs if argument != "--on-device"]
        if "--on-device" in session.posargs:  # or a lost device would pass on the stand-ins
            session.run("python", "-c", f"import bitlathe\nwith bitlathe.use({suite!r}): pass")
            session.run("bitlathe", "verify", *["--device=cpu"] * (suite == "arrayfire"))
        session.run("pytest", *folders(suite), *arguments)

    test.__doc__ = SUITES[suite]
    nox.session(name=f"test-{suite}")(test)


for name in SUITES:
    add_suite(name)


@nox.session
def wheels(session: nox.Session) -> None:
    """Builds each package's sdist, and from that its wheel, into dist/."""
    session.install("--no-compile", "build", "abi3audit")
    for file in Path("dist").glob("bitlathe*"):
        file.unlink()
    # With the build inside the unpacked sdist, ccache sees the same relative paths each time.
    settings = {"SKBUILD_BUILD_DIR": "build", "CCACHE_BASEDIR": tempfile.gettempdir()}
    for folder in PACKAGES.values():
        command = "python", "-m", "build", "--outdir=dist", *session.posargs, folder
        session.run(*command, env=build_settings() | settings, silent=True)
    session.run("abi3audit", "--strict", "--summary", *Path("dist").glob("*-abi3-*.whl"))


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, mypy and the direction of imports on the source, clang-format on C++."""
    share_torch(session, TORCH)
    session.install("--no-compile", f"torch=={TORCH}", "--requirement=tests/requirements-lint.txt")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    patterns = ("*.h", "*.cpp", "*.cu", "*.cuh")
    files = session.run("git", "ls-files", *patterns, silent=True, external=True) or ""
    session.run("clang-format", "--dry-run", "--Werror", *files.splitlines())
    sources = os.pathsep.join(map(str, Path("packages").glob("*/src")))
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": sources})
    session.run("mypy", env={"MYPYPATH": sources})


@nox.session
def bench(session: nox.Session) -> None:
    """`bitlathe bench`, beside every peer that PyPI has."""
    install(session, "tests/peers/requirements.txt")
    session.run("bitlathe", "bench", *session.posargs)
