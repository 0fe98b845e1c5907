"""Serves the same calls as driver.cpp, from the module that ships. It leaves torch out, which
would take a minute to import under qemu."""

import ctypes
import struct
import sys

from bitlathe_core import import_native

native = import_native("bitlathe_cpu")
DTYPES = native.Dtype.float32, native.Dtype.bfloat16, native.Dtype.float16
LINEAR, QUANTIZE, DECODE = 0, 3, 4
ARRAY_TAG = 0x7FF5 << 48
source, sink = sys.stdin.buffer, sys.stdout.buffer


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_uint32))
def one_thread(count):
    count[0] = 1
    return 0


def read_array():
    (size,) = struct.unpack("q", source.read(8))
    return ctypes.create_string_buffer(source.read(size), size)


def address(array):
    return ctypes.addressof(array) if len(array) else 0


def read_words(arrays):
    places = {ARRAY_TAG + index: address(array) for index, array in enumerate(arrays)}
    words = [places.get(word, word) for (word,) in struct.iter_unpack("q", read_array().raw)]
    return struct.pack(f"{len(words)}q", *words)


def decode(count):
    arrays = [read_array() for _ in range(count)]
    native.Decoder(isa, threads, read_words(arrays)).run(read_words(arrays))
    sink.write(b"".join(array.raw for array in arrays))
    sink.flush()


isa = [name for name, supported in native.instruction_sets().items() if supported][-1]
threads = native.Threads(0, ctypes.cast(one_thread, ctypes.c_void_p).value)
print(isa, flush=True)
while request := source.read(72):
    operation, exact, n, k, bits, group, factor_dtype, dtype, rows = struct.unpack("9q", request)
    if operation == DECODE:
        decode(rows)
        continue
    arrays = [read_array() for _ in range(5)]
    *stored, x, bias = map(address, arrays)
    encoding = read_array().raw, *struct.unpack("2q", read_array().raw)
    layout = native.Layout(n, k, bits, group, DTYPES[factor_dtype], *encoding)
    operator = native.Operator(isa, threads, layout, DTYPES[dtype])
    if operation == QUANTIZE:  # the importance comes in the place of the bias
        operator.quantize(x, bias, *stored)
        sink.write(b"".join(array.raw for array in arrays[:3]))
        sink.flush()
        continue
    weight = ctypes.create_string_buffer(layout.bytes)
    layout.pack(threads, *stored, address(weight))
    is_linear = operation == LINEAR
    out = ctypes.create_string_buffer(rows * (n if is_linear else k) * (2 if dtype else 4))
    if is_linear:
        operator.linear(bool(exact), x, rows, address(weight), bias, address(out))
    else:
        operator.dequantize(address(weight), x, rows, address(out))
    sink.write(out.raw)
    sink.flush()
