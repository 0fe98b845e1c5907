"""A stand-in for libcuda: it keeps contexts, streams and limits, and runs kernels on the shim."""

import ctypes
import json
import math
import re
import struct
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from itertools import count
from typing import NamedTuple

from cuda.stand_in.calls import StandIn, entry_point, require

from bitlathe_cuda._compiler import Variant
from bitlathe_cuda._signatures import ARGUMENTS

INVALID_VALUE, NOT_INITIALIZED, INVALID_DEVICE, INVALID_CONTEXT = 1, 3, 101, 201
NO_BINARY_FOR_GPU, INVALID_HANDLE, NOT_FOUND, LAUNCH_FAILED = 209, 400, 500, 719
CAPTURE_UNSUPPORTED, CAPTURE_IMPLICIT = 900, 906
RELAXED = 2
MOST_THREADS = dict.fromkeys(
    ("dequantize", "attend", "delta_rule", "project_floats", "routed_floats"), 128
)
"""The kernels' launch bounds."""

_drivers = []
"""A graph may be destroyed at any later time, and calls its driver then."""


class KernelNode(ctypes.Structure):
    _fields_ = (
        *(("func", c_void_p), ("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint)),
        *(("parameters", POINTER(c_void_p)), ("extra", c_void_p)),
    )


class Model(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int


class Launch(NamedTuple):
    variant: Variant
    ordinal: int
    stream: int


class FakeCompiler:
    """Writes what was asked for in place of machine code. test_compiler.py runs the real one."""

    architectures = (75, 80, 86, 89, 90, 100, 120)

    def image(self, variant, target):
        return json.dumps([variant, target]).encode()


class _Thread(threading.local):
    def __init__(self):
        self.contexts = []
        self.capture_mode = 0


def stream_of(ordinal, number=0):
    return 0x1000 * (ordinal + 1) + number


class FakeDriver(StandIn):
    """A context is its device's ordinal plus one. A module and its function share an index."""

    unexpected_status = LAUNCH_FAILED

    def __init__(self, models, program, memory):
        super().__init__()
        self.models, self.program, self.memory = models, program, memory
        self.thread = _Thread()
        self.started = self.capturing = self.backwards = False
        self.graph = None
        """The stand-in graph that is being captured, if any."""
        self.retained, self.modules, self.launches = set(), [], []
        self.graphs, self.executables, self.replays, self._handles = {}, {}, [], count(1)
        _drivers.append(self)

    def current(self):
        require(self.thread.contexts, INVALID_CONTEXT, "no context is current")
        return self.thread.contexts[-1] - 1

    def check_stream(self, stream):
        require(stream & ~0xFFF == stream_of(self.current()), INVALID_HANDLE, "a foreign stream")

    def enqueue(self, stream, work):
        """A capture runs nothing, and sees only its own stream."""
        if self.graph is None:
            work()
        else:
            require(stream == self.graph.stream, CAPTURE_IMPLICIT, "a stream outside the capture")
            self.graph.steps.append(self.memory.keeping_addresses(work))

    def check_may_allocate(self):
        allowed = not self.capturing or self.thread.capture_mode == RELAXED
        require(allowed, CAPTURE_UNSUPPORTED, "an unsafe call during graph capture")

    @entry_point(c_uint)
    def cuInit(self, flags):
        require(flags == 0, INVALID_VALUE, "flags")
        self.started = True

    @entry_point(c_int, POINTER(c_char_p))
    def cuGetErrorName(self, error, name):
        self._name = f"{error}: {self.errors[-1]}".encode()
        name[0] = self._name

    @entry_point(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        require(self.started, NOT_INITIALIZED, "no cuInit")
        require(0 <= ordinal < len(self.models), INVALID_DEVICE, "no such device")
        device[0] = ordinal

    @entry_point(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, size, device):
        text = f"stand-in {device}\0".encode()[:size]
        ctypes.memmove(name, text, len(text))

    @entry_point(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        capability, multiprocessors, shared_bytes = self.models[device]
        known = {16: multiprocessors, 75: capability // 10, 76: capability % 10, 97: shared_bytes}
        value[0] = known[attribute]

    @entry_point(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        self.retained.add(device)
        context[0] = device + 1

    @entry_point(POINTER(c_void_p))
    def cuCtxGetCurrent(self, context):
        context[0] = self.thread.contexts[-1] if self.thread.contexts else None

    @entry_point(c_void_p)
    def cuCtxPushCurrent_v2(self, context):
        require(context - 1 in self.retained, INVALID_CONTEXT, "not a context")
        self.thread.contexts.append(context)

    @entry_point(POINTER(c_void_p))
    def cuCtxPopCurrent_v2(self, context):
        context[0] = self.thread.contexts.pop()

    @entry_point(POINTER(c_int))
    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.thread.capture_mode = self.thread.capture_mode, mode[0]

    @entry_point(POINTER(c_void_p), c_char_p)
    def cuModuleLoadData(self, module, image):
        self.check_may_allocate()
        fields, target = json.loads(image)
        kind, built = target.split("_")
        capability = self.models[self.current()].capability
        runs = int(built) <= capability and (
            kind == "compute" or int(built) // 10 == capability // 10
        )
        require(runs, NO_BINARY_FOR_GPU, f"{target} on {capability}")
        loaded = {"variant": Variant(*fields), "ordinal": self.current(), "shared": 48 << 10}
        self.modules.append(loaded)
        module[0] = next(i for i, it in enumerate(self.modules, 1) if it is loaded)

    @entry_point(POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        require(name.decode() == self.modules[module - 1]["variant"].kernel, NOT_FOUND, name)
        function[0] = module

    @entry_point(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        most = self.models[self.current()].shared_bytes
        require(attribute == 8 and value <= most, INVALID_VALUE, "too much shared memory")
        self.modules[function - 1]["shared"] = value

    @entry_point(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        self.check_stream(stream)
        variant, run = self._launch(function, (gx, gy, gz), (bx, by, bz), shared, parameters, extra)
        self.launches.append(Launch(variant, self.current(), stream))
        self.enqueue(stream, run)

    @entry_point(POINTER(c_void_p), c_uint)
    def cuGraphCreate(self, graph, flags):
        require(flags == 0, INVALID_VALUE, "flags")
        graph[0] = handle = next(self._handles)
        self.graphs[handle] = {}

    @entry_point(POINTER(c_void_p), c_void_p, POINTER(c_void_p), c_size_t, POINTER(KernelNode))
    def cuGraphAddKernelNode_v2(self, node, graph, dependencies, edges, launch):
        it, nodes, after = launch[0], self.graphs[graph], set(dependencies[:edges])
        require(after <= set(nodes), INVALID_VALUE, "a node of another graph")
        _, run = self._launch(it.func, it.grid[:], it.block[:], it.shared, it.parameters, it.extra)
        node[0] = handle = next(self._handles)
        nodes[handle] = after, run

    @entry_point(POINTER(c_void_p), c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        """Of the nodes that are ready, the newest runs first, so a missing edge shows."""
        require(flags == 0, INVALID_VALUE, "flags")
        self.check_may_allocate()
        nodes, order = self.graphs[graph], {}
        while waiting := [it for it in nodes if it not in order]:
            ready = max(it for it in waiting if nodes[it][0] <= order.keys())
            order[ready] = nodes[ready][1]
        executable[0] = handle = next(self._handles)
        self.executables[handle] = self.current(), list(order.values())

    @entry_point(c_void_p, c_void_p)
    def cuGraphLaunch(self, executable, stream):
        ordinal, runs = self.executables[executable]
        require(ordinal == self.current(), INVALID_HANDLE, "a graph of another context")
        require(not self.capturing, CAPTURE_UNSUPPORTED, "a graph's launch cannot be captured")
        self.check_stream(stream)
        self.replays.append((executable, stream))
        for run in runs:
            run()

    @entry_point(c_void_p)
    def cuGraphExecDestroy(self, executable):
        del self.executables[executable]

    @entry_point(c_void_p)
    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    def _launch(self, function, grid, block, shared, parameters, extra):
        """Checks it, and copies its argument. Its addresses are looked up when it runs."""
        variant, ordinal, most_shared = self.modules[function - 1].values()
        require(ordinal == self.current(), INVALID_HANDLE, "a function of another context")
        most_threads = 32 * variant.max_warps or MOST_THREADS.get(variant.kernel, 1024)
        fits = min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16
        require(fits, INVALID_VALUE, "the grid")
        require(0 < math.prod(block) <= most_threads, INVALID_VALUE, "the block")
        require(shared <= most_shared and not extra, INVALID_VALUE, "shared memory")
        data = ctypes.string_at(parameters[0], ARGUMENTS[variant.kernel].size)

        def run():
            self.program.launch(
                variant.kernel,
                grid=grid,
                block=block,
                arguments=[
                    struct.pack(f"{len(variant) - 1}i", *variant[1:]),
                    self._struct(variant.kernel, data),
                ],
                shared_bytes=shared,
                backwards=self.backwards,
            )

        return variant, run

    def _struct(self, kernel, data):
        """The kernel's struct, with a tensor for each pointer."""
        members, done = [], 0
        for place in _pointers(kernel):
            if address := int.from_bytes(data[place : place + 8], "little"):
                members += data[done:place], self.memory.pointer(address)
                done = place + 8
        return *members, data[done:]


@cache
def _pointers(kernel):
    fields = re.sub(r"(\d+)P", lambda it: "P" * int(it[1]), ARGUMENTS[kernel].format)
    return [struct.calcsize(fields[: it.end()]) - 8 for it in re.finditer("P", fields)]
