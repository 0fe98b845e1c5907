"""Builds kernels with the host shim (simt.h), and launches them on torch's CPU tensors.

    program = Program('#include "my_dialect.h" ... SIMT_KERNEL("scale", scale<4>);', include=[HERE])
    program.launch("scale", grid=2, block=64, arguments=[x, ctypes.c_float(2), (out, c_int(n))])

The kernels run in a child process under AddressSanitizer and UBSan, on copies that are exactly as
long as the tensors and aligned as they are. What the kernel changes is copied back.
"""

import bisect
import ctypes
import functools
import os
import shutil
import struct
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import torch

HERE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "c++")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
FLAGS = ("-std=c++20", "-g1", "-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas")

_address = torch.Tensor.data_ptr  # a stand-in may later watch who takes addresses


class KernelError(Exception):
    """A launch overran, deadlocked, diverged or failed. The message is the child's report."""


class Table(NamedTuple):
    """A tensor that the kernel only reads, and that holds addresses."""

    tensor: torch.Tensor
    targets: dict[int, torch.Tensor]
    """By the byte at which each one's address lies."""


class Program:
    """`flags` come after the defaults, so `-O0` or `-Wno-...` there wins."""

    def __init__(self, source, *, include=(), flags=(), subgroup_size=32):
        self.subgroup_size = subgroup_size
        self._folder = Path(tempfile.mkdtemp(dir=_workplace().name))
        self._lock = threading.Lock()
        self._child = None
        (self._folder / "kernels.cpp").write_text(source)
        folders = [f"-I{Path(folder).resolve()}" for folder in (HERE, *include)]
        kernels = _compile("kernels.cpp", self._folder, "-O1", *SANITIZERS, *folders, *flags)
        _run([COMPILER, *SANITIZERS, kernels, *_runtime(), "-o", "program"], self._folder)

    def launch(self, name, *, grid, block, arguments, shared_bytes=0, backwards=False):
        """Runs a kernel. `backwards` reverses the order of blocks and threads, to show races.

        An argument is a tensor or a Table (a pointer), None (a null pointer), a ctypes value,
        bytes, or a tuple of those, which is laid out as a C struct.
        """
        laid_out = [_lay_out(argument) for argument in arguments]
        tables = [table for _, _, pointers in laid_out for _, table in pointers]
        spans = _merge(_span(it) for table in tables for it in (table[0], *table[1].values()))

        def find(tensor):
            """Its buffer, and its offset there."""
            address = _address(tensor)
            index = bisect.bisect(spans, address, key=lambda span: span[0]) - 1
            return index, address - spans[index][0]

        shape = (*_three(grid), *_three(block), self.subgroup_size, shared_bytes, backwards)
        request = [_blob(name.encode()), struct.pack("9I", *shape), _number(len(spans))]
        for start, end in spans:  # torch aligns to 64 bytes, which stands for a device's 256
            request += [_number(start % 64), _blob(ctypes.string_at(start, end - start))]
        request.append(_number(sum(len(table.targets) for table in tables)))
        for tensor, targets in tables:
            index, start = find(tensor)
            request += [
                struct.pack("4Q", index, start + at, *find(it)) for at, it in targets.items()
            ]
        request.append(_number(len(laid_out)))
        for data, _, pointers in laid_out:
            places = []
            for place, table in pointers:
                index, offset = find(table.tensor)
                data[place : place + 8] = _number(offset)
                places += [_number(place), _number(index)]
            request += [_blob(data), _number(len(pointers)), *places]

        with self._lock:
            self._send(b"".join(request))
            for start, _ in spans:
                changed = self._receive(name, struct.unpack("Q", self._receive(name, 8))[0])
                ctypes.memmove(start, changed, len(changed))
            self._receive(name, 1)

    def close(self):
        """Ends the child process. A later launch starts another."""
        if self._child:
            self._stop()
            self._child = None

    def _send(self, request):
        if not self._child:
            with (self._folder / "log").open("wb") as log:
                pipe = subprocess.PIPE
                program = self._folder / "program"
                self._child = subprocess.Popen([program], stdin=pipe, stdout=pipe, stderr=log)
            self._stop = weakref.finalize(self, _stop, self._child)
        self._child.stdin.write(request)
        self._child.stdin.flush()

    def _receive(self, name, size):
        data = self._child.stdout.read(size)
        if len(data) < size:
            self.close()
            raise KernelError(f"{name}: {(self._folder / 'log').read_text(errors='replace')}")
        return data


def _stop(child):
    child.kill()
    child.communicate()


@functools.cache
def _workplace():
    return tempfile.TemporaryDirectory(prefix="simt-")


@functools.cache
def _runtime():
    """The shim's own objects. They are not instrumented, which makes launches much faster."""
    folder = Path(_workplace().name)
    return [
        _compile(HERE / "scheduler.cpp", folder, "-O2"),
        _compile(HERE / "server.cpp", folder, "-O1"),
    ]


def _compile(source, folder, *flags):
    output = Path(source).stem + ".o"
    launcher = ["ccache"] if shutil.which("ccache") else []
    _run([*launcher, COMPILER, *FLAGS, *flags, "-c", source, "-o", output], folder)
    return folder / output


def _run(command, folder):
    environment = os.environ | {"CCACHE_NOHASHDIR": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr}")


def _lay_out(argument):
    """Returns its bytes, its alignment, and (place, Table) for each pointer in it."""
    if isinstance(argument, torch.Tensor):
        argument = Table(argument, {})
    if isinstance(argument, Table):
        assert argument.tensor.device.type == "cpu"
        return bytearray(8), 8, [(0, argument)] if argument.tensor.numel() else []
    if argument is None:
        return bytearray(8), 8, []
    if isinstance(argument, bytes):
        return bytearray(argument), 1, []
    if not isinstance(argument, tuple):
        alignment = ctypes.alignment(argument)  # refuses a Python number, which has no size
        return bytearray(argument), alignment, []
    data, widest, pointers = bytearray(), 1, []
    for member, alignment, inner in map(_lay_out, argument):
        data += bytes(-len(data) % alignment)
        pointers += [(len(data) + place, tensor) for place, tensor in inner]
        data += member
        widest = max(widest, alignment)
    return data + bytes(-len(data) % widest), widest, pointers


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = _address(tensor)
    return start, start + (last + 1) * tensor.element_size()


def _merge(spans):
    """Tensors that overlap share one buffer."""
    merged = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def _three(size):
    return (*size, 1, 1)[:3] if isinstance(size, tuple | list) else (size, 1, 1)


def _number(value):
    return struct.pack("Q", value)


def _blob(data):
    return _number(len(data)) + data
