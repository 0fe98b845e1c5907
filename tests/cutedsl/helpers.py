import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from bitlathe_core.contract import LinearCall
from bitlathe_core.format import WeightInfo

ON_GPU = torch.cuda.is_available()
DEVICE = torch.empty(0, device="cuda" if ON_GPU else "cpu").device


def linear_call(rows=1, n=8, k=64):
    """Its variant is one that the self-test compiles anyway."""
    return LinearCall(DEVICE, torch.float32, rows, WeightInfo(n, k, 4, 64, torch.float16), False)


def in_new_process(code, *arguments):
    """Returns what the code prints. The DSL has its own CUDA runtime there."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
    environment.pop("CUTE_DSL_LIBS", None)
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
