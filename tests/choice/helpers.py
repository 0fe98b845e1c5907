import os
import subprocess
import sys
from pathlib import Path

import torch

import bitlathe


def problem(bits=4, rows=2, dtype=torch.float32):
    """x, w and the result of `linear`, in whole numbers that every dtype holds."""
    codes = (torch.arange(3 * 32).view(3, 32) % 2).to(torch.uint8)
    scales = torch.tensor([[1.0], [2.0], [-1.0]])
    w = bitlathe.QuantizedWeight.from_codes(codes, scales, scales * 0, bits=bits, group_size=32)
    expected = torch.tensor([16, 32, -16], dtype=dtype).expand(rows, 3)
    return torch.ones(rows, 32, dtype=dtype), w, expected


def run_linear(**options):
    """Runs `linear`, checks the result, and returns the explanation."""
    x, w, expected = problem(**options)
    torch.testing.assert_close(bitlathe.linear(x, w), expected)
    return bitlathe.explain(bitlathe.linear, x, w)


def status(name):
    return next(status for status in bitlathe.backends() if status.name == name)


def python(*arguments, path=(), **variables):
    """Runs a new interpreter that sees the real backends and those in `path`."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("BITLATHE_")} | variables
    env["PYTHONPATH"] = os.pathsep.join(map(str, [*path, Path(__file__).parents[1]]))
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done
