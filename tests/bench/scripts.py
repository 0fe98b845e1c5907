"""Runs and imports the scripts in benchmarks/."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(__file__).parents[2] / "benchmarks"


def load(name):
    return SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))


def output_of(name, *arguments):
    command = [sys.executable, FOLDER / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
