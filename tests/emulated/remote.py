"""A backend whose kernels run in another process: one of the programs in driver/."""

import contextlib
import struct
import subprocess
from functools import partial

import torch

from bitlathe_core.contract import Backend, Kernel
from bitlathe_core.decoder import OPERATIONS
from bitlathe_cpu._backend import CpuBackend
from bitlathe_cpu._layout import native_encoding
from bitlathe_cpu._words import Writer

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ARRAY_TAG = 0x7FF5 << 48  # a NaN as a float, and too large as a size


def bytes_of(tensor):
    return (
        b"" if tensor is None or not tensor.numel() else tensor.view(torch.uint8).numpy().tobytes()
    )


class Remote(Backend):
    contract = 1
    name = "remote"
    devices = ("cpu",)
    operations = ("linear", "embedding", "dequantize", "quantize", "decode")
    decode_operations = OPERATIONS
    priority = 0
    format_additions = CpuBackend.format_additions
    batch_invariant = CpuBackend.batch_invariant

    def __init__(self, process):
        self.process = process
        self.isa = process.stdout.readline().decode().strip()

    def select(self, call):
        if call.operation == "decode":
            return Kernel(f"{self.isa} decoder", partial(self.decode, call))
        n, k = call.weight.n, call.weight.k

        def linear(x, parts, bias):
            return self.ask(call, call.rows, [*parts, x, bias], (*x.shape[:-1], n))

        def embedding(indices, parts):
            return self.ask(call, len(indices), [*parts, indices, None], (len(indices), k))

        def dequantize(parts):
            return self.ask(call, n, [*parts, None, None], (n, k))

        def quantize(values, importance, scales, offsets):
            codes = torch.full((n, call.weight.row_bytes), 0xFF, dtype=torch.uint8)
            self.send(call, n, [codes, scales, offsets, values, importance])
            self.receive(codes, scales, offsets)
            return codes

        runs = {run.__name__: run for run in (linear, embedding, dequantize, quantize)}
        return Kernel(f"{self.isa} {call.operation}", runs[call.operation])

    def decode(self, call, x, step):
        tensors = []

        def locate(tensor, nbytes):
            for index, known in enumerate(tensors):  # a recurrent page may be written in place
                if known.data_ptr() == tensor.data_ptr():
                    return ARRAY_TAG + index
            tensors.append(tensor.detach().view(-1).view(torch.uint8)[:nbytes])
            return ARRAY_TAG + len(tensors) - 1

        call.check(x, step)
        result, writer = call.new_result(step), Writer(call, locate)
        words = writer.program, writer.step(x, step, result, lambda page: locate(page.tensor, None))
        header = struct.pack("9q", self.operations.index("decode"), *[0] * 7, len(tensors))
        self.write(header, [*map(bytes_of, tensors), *words])
        self.receive(*tensors)
        return result

    def ask(self, call, rows, tensors, shape):
        out = torch.empty(shape, dtype=call.dtype)
        self.send(call, rows, tensors)
        self.receive(out)
        return out

    def send(self, call, rows, tensors):
        info = call.weight
        flags = self.operations.index(call.operation), getattr(call, "exact", False)
        sizes = info.n, info.k, info.bits, info.group_length
        dtypes = DTYPES.index(info.scale_dtype), DTYPES.index(getattr(call, "dtype", DTYPES[0]))
        table, zero, block_groups = native_encoding(info)
        encoding = struct.pack(f"{len(table)}f", *table), struct.pack("2q", zero, block_groups)
        header = struct.pack("9q", *flags, *sizes, *dtypes, rows)
        self.write(header, [*map(bytes_of, tensors), *encoding])

    def write(self, header, arrays):
        self.process.stdin.write(header)
        for data in arrays:
            self.process.stdin.write(struct.pack("q", len(data)) + data)
        self.process.stdin.flush()

    def receive(self, *tensors):
        for out in tensors:
            received = self.process.stdout.readinto(out.view(torch.uint8).numpy())
            assert received == out.nbytes, f"the driver ended with status {self.process.wait()}"


@contextlib.contextmanager
def remote(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Remote(process)
    assert process.returncode == 0
