"""The project's tasks. `nox -l` lists them; arguments after `--` go to the tool that runs."""

from __future__ import annotations

import shutil
from pathlib import Path

import nox

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "venv"

VENDORS = ("cuda", "cutedsl", "mps", "ascend", "arrayfire")
"""Each is an extra of the meta-package, and has a folder under tests/."""


def install(session: nox.Session, extra: str, requirements: Path) -> None:
    """Builds and installs the wheels as a user would, with warnings as errors."""
    session.install("-r", "tests/requirements.txt", "-r", str(requirements))
    env = {"CMAKE_ARGS": "-DBITLATHE_WERROR=ON"}
    if shutil.which("ccache"):
        env["CMAKE_CXX_COMPILER_LAUNCHER"] = "ccache"
    session.install(f".[{extra}]", env=env)


@nox.session
def tests(session: nox.Session) -> None:
    """Everything but the vendors' wheels. `-- --full` runs the whole conformance grid."""
    install(session, "models", Path("tests/requirements-main.txt"))
    session.run("pytest", *(f"--ignore=tests/{vendor}" for vendor in VENDORS), *session.posargs)


def add_vendor_session(vendor: str) -> None:
    def test(session: nox.Session) -> None:
        install(session, vendor, Path("tests", vendor, "requirements.txt"))
        session.run("pytest", f"tests/{vendor}", *session.posargs)

    test.__doc__ = f"The {vendor} wheel: on its device if there is one, else on stand-ins."
    nox.session(name=f"test-{vendor}")(test)


for name in VENDORS:
    add_vendor_session(name)
