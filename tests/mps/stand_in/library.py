"""Stands in for `torch._C._mps_compileShader`, with CPU tensors in the place of MPS ones.

Arguments are bound as in torch/csrc/mps/Module.cpp and ATen/native/mps/OperationUtils.mm, with
torch's own messages. What torch leaves to Metal, whose validation layer would end the process,
raises MetalError. The limits are those of Apple's Metal Feature Set Tables for the M1 and later.
"""

import ctypes
import functools
import zlib
from math import prod

import torch
from mps.stand_in.compiler import BUFFER_SLOTS, HERE, compile_metal
from simt.program import Program

MAX_INLINE_BYTES = 4096
CASTS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,
    "int16": torch.int16,
    "int8": torch.int8,
    "uint8": torch.uint8,
}


class MetalError(Exception):
    """A launch that Metal forbids."""


class ShaderLibrary:
    def __init__(self, source):
        self._compiled = compile_metal(source)

    def __dir__(self):
        return list(self._compiled.kernels)

    def __getattr__(self, name):
        if name not in self._compiled.kernels:
            raise RuntimeError(f"Failed to create function state object for: {name}")
        return MetalKernel(self._compiled.path, name, self._compiled.kernels[name])


class MetalKernel:
    max_threads_per_threadgroup = 1024
    thread_execution_width = 32
    backwards = None
    """The order of the threads. If None, it follows from the launch, so that tests meet both."""

    def __init__(self, path, name, parameters):
        self._names = _text(str(path)), _text(f"run_{name}")
        self._buffers = [parameter for parameter in parameters if parameter.slot is not None]

    def __call__(self, *arguments, threads=None, group_size=None, arg_casts=None):
        threads, group_size = _size(threads), _size(group_size)
        if not isinstance(arg_casts, dict):
            arg_casts = dict.fromkeys(range(len(arguments)), arg_casts)
        bound = [_bind(argument, arg_casts.get(i)) for i, argument in enumerate(arguments)]
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        threads = threads or [tensor.numel() for tensor in tensors[:1]]
        group_size = self._checked_group_size(threads, group_size)
        self._check_buffers(arguments, bound)

        backwards = self.backwards
        if backwards is None:
            backwards = zlib.crc32(repr([tuple(t.shape) for t in tensors]).encode()) % 2 == 1
        _program().launch(
            "dispatch",
            grid=[-(-total // size) for total, size in zip(threads, group_size, strict=True)],
            block=group_size,
            arguments=[
                *self._names,
                (*bound, *[None] * (BUFFER_SLOTS - len(bound))),
                tuple(map(ctypes.c_uint, (*threads, 1, 1)[:3])),
            ],
            shared_bytes=1,
            backwards=backwards,
        )

    def _checked_group_size(self, threads, group_size):
        limit = self.max_threads_per_threadgroup
        if not threads:
            raise RuntimeError("Number of threads is undefined or has wrong dimension")
        if group_size is None:
            group_size = (
                [min(*threads, limit)] if len(threads) == 1 else [limit, 1, 1][: len(threads)]
            )
        if len(group_size) != len(threads):
            raise RuntimeError("Expected threads->size() == group_size->size() to be true")
        if prod(group_size) > limit:
            raise ValueError(f"Threadgroup size exceeds {limit} limit")
        if not all(0 < size < 2**32 for size in (*threads, *group_size)):
            raise MetalError(f"cannot dispatch {threads} threads in groups of {group_size}")
        return group_size

    def _check_buffers(self, arguments, bound):
        if len(bound) > BUFFER_SLOTS:
            raise MetalError(f"{len(bound)} buffers; a kernel has {BUFFER_SLOTS} slots")
        for kind, name, _, slot in self._buffers:
            if slot >= len(bound):
                raise MetalError(f"missing buffer binding at index {slot} for {name}")
            if not isinstance(arguments[slot], torch.Tensor):
                if "constant" not in kind and "const " not in kind:
                    raise MetalError(f"{name} may be written to, but is bound to inline bytes")
            elif "constant" in kind and bound[slot].storage_offset() * bound[slot].itemsize % 4:
                raise MetalError(f"the offset of constant buffer {name} is not a multiple of 4")


def _size(value):
    if value is None:
        return None
    size = [value] if isinstance(value, int) else list(value)
    if not all(isinstance(length, int) and length >= 0 for length in size):
        raise RuntimeError(f"Unable to cast Python instance {value!r} to C++ type")
    if not 0 < len(size) < 4:
        raise RuntimeError("Expected vec.size() > 0 && vec.size() < 4 to be true")
    return size


def _bind(argument, cast):
    """A tensor is its memory from its storage offset, whatever its strides. The rest is inline."""
    if isinstance(argument, torch.Tensor):
        if argument.dtype == torch.float64:
            raise TypeError("the MPS framework doesn't support float64")
        return argument
    if not isinstance(argument, int | float | tuple | list):
        raise RuntimeError("Unsupported argument type")
    values = argument if isinstance(argument, tuple | list) else [argument]
    if not values:
        raise RuntimeError("Empty list/tuple can not be an argument to metal kernel")
    dtype, kinds = (
        (torch.int64, int) if isinstance(values[0], int) else (torch.float32, int | float)
    )
    if not all(isinstance(value, kinds) for value in values):
        raise RuntimeError("Unexpected argument types")
    if cast and cast not in CASTS:
        raise RuntimeError(f"Unsupported cast instruction {cast}")
    inline = torch.tensor(values, dtype=dtype, device="cpu").to(CASTS.get(cast, dtype))
    if inline.nbytes > MAX_INLINE_BYTES:
        raise MetalError(f"{inline.nbytes} inline bytes; setBytes takes {MAX_INLINE_BYTES}")
    return inline


def _text(text):
    return torch.frombuffer(bytearray(text.encode() + b"\0"), dtype=torch.uint8)


@functools.cache
def _program():
    return Program((HERE / "host.cpp").read_text(), include=[HERE], flags=["-O2"])
