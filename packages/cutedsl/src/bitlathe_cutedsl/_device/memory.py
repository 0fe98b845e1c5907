"""Typed access to global memory, from the bare addresses that kernels receive."""

import math

import cutlass
from cutlass import Float16, Float32, Int64, Uint16, Uint32, cute
from cutlass._mlir.dialects import llvm

from bitlathe_cutedsl._variant import WIDEST_LOAD

# Types go by name: the DSL cannot carry a variable that holds one into a loop or a branch.
_TYPES = {
    "float32": Float32,
    "float16": Float16,
    "bfloat16": cutlass.BFloat16,
    "uint32": Uint32,
    "uint16": Uint16,
    "uint8": cutlass.Uint8,
}
# It has moved between the known-good versions, and its old place warns.
_GLOBAL = (getattr(cutlass, "AddressSpace", None) or cute.AddressSpace).gmem


def load(array: Int64, dtype: str, index: Int64, size: int = 1) -> cute.TensorSSA:
    """Reads piece number `index` of an array that is cut into pieces of `size` values.

    The array must be aligned for the widest load that divides a piece.
    """
    return _piece(array, dtype, index, size).load()


def load_floats(array: Int64, dtype: str, index: Int64, size: int) -> cute.TensorSSA:
    """Reads a piece as `load` does, and widens it to float32."""
    if dtype == "float32" or size == 1:
        return load(array, dtype, index, size).to(Float32)
    # Version 4.5.2 drops the conversion from a load of a 16-bit vector, so read words instead.
    words, floats = load(array, "uint32", index, size // 2), cute.make_rmem_tensor(size, Float32)
    for i in range(size // 2):
        floats[2 * i], floats[2 * i + 1] = _widen_pair(Uint32(words[i]), dtype)
    return floats.load()


def store(array: Int64, dtype: str, index: Int64, value: Float32) -> None:
    _piece(array, dtype, index, 1)[0] = value.to(_TYPES[dtype])


def _widen_pair(word: Uint32, dtype: str) -> list[Float32]:
    if dtype == "bfloat16":
        return [_with_bits(Float32, bits) for bits in (word << 16, word >> 16 << 16)]
    return [Float32(_with_bits(Float16, Uint16(bits))) for bits in (word, word >> 16)]


def _with_bits(kind: type[cutlass.Numeric], bits: cutlass.Numeric) -> cutlass.Numeric:
    return kind(llvm.bitcast(kind.mlir_type, bits.ir_value()))


def _piece(array: Int64, dtype: str, index: Int64, size: int) -> cute.Tensor:
    length = size * _TYPES[dtype].width // 8
    pointer = cute.make_ptr(
        _TYPES[dtype],
        array + index * length,
        _GLOBAL,
        assumed_align=math.gcd(length, WIDEST_LOAD),
    )
    return cute.make_tensor(pointer, cute.make_layout(size))
