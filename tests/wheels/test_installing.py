"""From a new environment to an answer, outside the checkout. A git URL installs the last commit."""

import os
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest
from wheels.dist import ROOT, wheel

QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of Italy?"


def pytest_generate_tests(metafunc):
    ways = [("wheels", "newest"), ("git", "bundled")]
    if metafunc.config.getoption("--full"):
        ways += [("wheels", "bundled"), ("git", "newest")]
    metafunc.parametrize(("source", "pip"), ways)


@pytest.fixture
def run(tmp_path, pip):
    """Runs a program of a new environment, which borrows all of this one's packages but ours."""
    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    (borrowed := tmp_path / "borrowed").mkdir()
    for entry in Path(sysconfig.get_path("platlib")).iterdir():
        if not entry.name.startswith(("bitlathe", "pip")):
            (borrowed / entry.name).symlink_to(entry)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n")
    # As in `nox -s wheels`, so that ccache has the kernels.
    env = os.environ | {"SKBUILD_BUILD_DIR": "build", "CCACHE_BASEDIR": tempfile.gettempdir()}

    def run(program, *arguments):
        command = [tmp_path / "env" / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    if pip == "newest":
        run("pip", "install", "--upgrade", "pip")
    return run


def test_the_main_job(run, source, pip, pytestconfig):
    if source == "wheels":
        wanted = wheel("bitlathe_core"), wheel("bitlathe_cpu"), f"{wheel('bitlathe')}[models]"
    else:
        wanted = [f"bitlathe[models] @ git+{ROOT.as_uri().replace(':///', '://localhost/')}"]
    run("pip", "install", *wanted)
    if pytestconfig.getoption("--full"):
        run("pip", "install", *wanted)  # over itself
        if source == "git":  # the hint for an absent backend
            run("pip", "install", "bitlathe[arrayfire]")
            run("python", "-c", "import bitlathe_arrayfire._native")
    assert "Rome" in run("bitlathe", "generate", *QUESTION, "--bits=4", "--max-new-tokens=12")
