"""A backend whose kernels run in another process: one of the programs in driver/."""

import contextlib
import struct
import subprocess

import torch

from bitlathe_core.contract import Backend, EmbeddingCall, Kernel, LinearCall

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class Remote(Backend):
    contract = 1
    name = "remote"
    devices = ("cpu",)
    operations = ("linear", "embedding", "dequantize")
    priority = 0

    def __init__(self, process):
        self.process = process
        self.isa = process.stdout.readline().decode().strip()

    def select(self, call):
        n, k = call.weight.n, call.weight.k

        def linear(x, parts, bias):
            return self.ask(call, call.rows, [*parts, x, bias], (*x.shape[:-1], n))

        def embedding(indices, parts):
            return self.ask(call, len(indices), [*parts, indices, None], (len(indices), k))

        def dequantize(parts):
            return self.ask(call, n, [*parts, None, None], (n, k))

        run = {LinearCall: linear, EmbeddingCall: embedding}.get(type(call), dequantize)
        return Kernel(f"{self.isa} {call.operation}", run)

    def ask(self, call, rows, tensors, shape):
        info = call.weight
        flags = isinstance(call, LinearCall), getattr(call, "exact", False)
        sizes = info.n, info.k, info.bits, info.group_length
        dtypes = DTYPES.index(info.scale_dtype), DTYPES.index(call.dtype)
        self.process.stdin.write(struct.pack("9q", *flags, *sizes, *dtypes, rows))
        for tensor in tensors:
            data = b"" if tensor is None else tensor.view(torch.uint8).numpy().tobytes()
            self.process.stdin.write(struct.pack("q", len(data)) + data)
        self.process.stdin.flush()
        out = torch.empty(shape, dtype=call.dtype)
        received = self.process.stdout.readinto(out.view(torch.uint8).numpy())
        assert received == out.nbytes, f"the driver ended with status {self.process.wait()}"
        return out


@contextlib.contextmanager
def remote(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Remote(process)
    assert process.returncode == 0
