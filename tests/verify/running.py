"""Runs `bitlathe verify` as a user does."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Run(NamedTuple):
    status: int
    output: str
    report: dict

    def backend(self, name):
        return next(backend for backend in self.report["backends"] if backend["name"] == name)

    def having(self, outcome, name):
        """The backend's sections in which some check had that outcome."""
        return {section["name"] for section in self.backend(name)["sections"] if section[outcome]}

    def assert_passed(self, name, *sections):
        """Checks of at least these sections passed, and only a lack of transformers failed any."""
        if importlib.util.find_spec("transformers"):
            assert self.status == 0, self.output
        else:
            assert not self.report["problems"], self.output
            self.assert_lacks_transformers(name)
        assert self.having("passed", name) >= {"real layers", "linear", *sections}, self.output

    def assert_lacks_transformers(self, name):
        failures = [it for backend in self.report["backends"] for it in backend["failures"]]
        assert (self.status, self.having("failed", name)) == (1, {"engine", "race"}), self.output
        assert all("bitlathe[models]" in it["message"] for it in failures), self.output


def verify(folder, *options, stand_in=None, **variables):
    """`stand_in` is the `module:function` that sets one up. Backends in `folder` are found."""
    env = os.environ | variables | {"PYTHONPATH": os.pathsep.join([str(folder), str(HERE.parent)])}
    program = ["-m", "bitlathe"]
    if stand_in:
        program, env["STAND_IN"] = [HERE / "on_stand_in.py"], stand_in
    file = folder / "report.json"
    unhurried = "--shrink=64", "--seconds=3000"
    command = [sys.executable, *program, "verify", f"--report={file}", *unhurried, *options]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    assert file.stat().st_size, done.stderr
    return Run(done.returncode, done.stdout, json.loads(file.read_text(encoding="utf-8")))
