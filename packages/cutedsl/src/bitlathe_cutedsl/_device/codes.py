"""Reads a span of codes from the stored bit stream, and turns them into float32."""

from cutlass import Float32, Int32, Int64, Uint32, cute
from cutlass._mlir.dialects import llvm

from bitlathe_cutedsl._device.memory import load
from bitlathe_cutedsl._variant import Variant

MANTISSA_BITS = 23
EXPONENT_BIAS = 127


def read_span(variant: Variant, row: Int64, span: Int32) -> list[Uint32]:
    """The bits of one span of the row at that address, as little-endian words."""
    bits = variant.bits
    if variant.span == 32:
        words = load(row, "uint32", Int64(span), bits)
        return [Uint32(words[i]) for i in range(bits)]
    if variant.span == 16:
        loaded = load(row, "uint16", Int64(span), bits)
        halves = [Uint32(loaded[i]) for i in range(bits)] + [Uint32(0)]
        return [halves[i] | halves[i + 1] << 16 for i in range(0, bits, 2)]
    # A code that lies in one byte reads that byte twice, so nothing past the row is read.
    first = span * bits
    low, high = (
        Uint32(load(row, "uint8", Int64(bit >> 3))[0]) for bit in (first, first + bits - 1)
    )
    return [(low | high << 8) >> Uint32(first & 7)]


def to_floats(variant: Variant, words: list[Uint32]) -> cute.TensorSSA:
    """The span's codes, exactly, without the GPU's slow conversion from integers.

    A code at bit p of a mantissa, under the exponent of 2**(23 - p), is the number
    2**(23 - p) + code. So one shift serves all the codes that fit in a mantissa. A signed code is
    made unsigned by flipping its top bit.
    """
    bits = variant.bits
    top_bit = 1 << (bits - 1) if variant.signed else 0
    codes = cute.make_rmem_tensor(variant.span, Float32)
    start, window = 0, words[0]
    for i in range(variant.span):
        if (i + 1) * bits - start > MANTISSA_BITS or i * bits % 32 == 0:
            start = i * bits
            window = _window(words, start)
        place = i * bits - start
        power = MANTISSA_BITS - place
        flips = (EXPONENT_BIAS + power) << MANTISSA_BITS | top_bit << place
        codes[i] = _mask_and_flip(window, (2**bits - 1) << place, flips) - float(2**power + top_bit)
    return codes.load()


def _window(words: list[Uint32], start: int) -> Uint32:
    """At least a mantissa's worth of the stream, from that bit on."""
    index, shift = divmod(start, 32)
    if shift + MANTISSA_BITS > 32 and index + 1 < len(words):
        return words[index] >> shift | words[index + 1] << (32 - shift)
    return words[index] >> shift


def _mask_and_flip(word: Uint32, mask: int, flips: int) -> Float32:
    """The float whose bits are `(word & mask) ^ flips`, in one instruction."""
    truth_table = (0xF0 & 0xCC) ^ 0xAA
    text = f"lop3.b32 $0, $1, {mask}, {flips}, {truth_table};"
    return Float32(llvm.inline_asm(Float32.mlir_type, [word.ir_value()], text, "=f,r"))
