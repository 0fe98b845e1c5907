"""Running a chat template or compiling a grammar in another process, which may be killed.

Both are programs from strangers. A template can loop or fill the memory, and a deep grammar can
overflow llguidance's stack. `sandboxed.py` is the other side.
"""

from __future__ import annotations

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from queue import Empty, LifoQueue
from typing import Any

_PATIENCE_SECONDS = 0.5
"""How long to wait for a process that is in use, rather than start another."""

_idle: LifoQueue[subprocess.Popen[bytes]] = LifoQueue()
_running: set[subprocess.Popen[bytes]] = set()


class OverLimit(ValueError):
    """The process ran out of time, memory or stack."""


def run(task: str, seconds: float, **arguments: Any) -> Any:
    """The result of that function of `sandboxed.py`, within that much of the processor's time."""
    request = json.dumps([task, seconds, arguments]).encode() + b"\n"
    process = _take()
    assert process.stdin
    assert process.stdout
    line = b""
    try:
        with suppress(OSError):
            process.stdin.write(request)
            process.stdin.flush()
            line = process.stdout.readline()
    finally:
        if line.endswith(b"\n"):
            _idle.put(process)
        else:
            _end(process)
    if not line.endswith(b"\n"):
        raise OverLimit(f"it needs over {seconds:g} s, or too much memory")
    result, error = json.loads(line)
    if error is not None:
        raise ValueError(error)
    return result


def start() -> None:
    """Has a process get ready for templates, which takes a second, without waiting for it."""
    _idle.put(_new_process("render"))


def _take() -> subprocess.Popen[bytes]:
    with suppress(Empty):
        while (process := _idle.get(bool(_running), _PATIENCE_SECONDS)).poll() is not None:
            _end(process)
        return process
    return _new_process()


def _new_process(*first_tasks: str) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        [sys.executable, str(Path(__file__).with_name("sandboxed.py")), *first_tasks],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is not meant for it
    )
    _running.add(process)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    _running.discard(process)
    with suppress(OSError), process:
        process.kill()


@atexit.register
def _end_all() -> None:
    for process in list(_running):
        _end(process)
