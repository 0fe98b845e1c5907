"""The PTX instructions that compute one register from others."""

import numpy as np

TYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    "f16": np.dtype("f2"),
    "f32": np.dtype("f4"),
    "bf16": np.dtype("u2"),
    "pred": np.dtype(bool),
}


class Fault(Exception):
    """The kernel did something illegal, or something that this interpreter does not know."""


def _fused(a, b, c):
    # The product is exact in float64. Rounding the sum twice differs from once only in rare ties.
    return (a.astype("f8") * b + c).astype("f4")


def _three_way(a, b, c, table):
    result = np.zeros_like(a)
    for i in range(8):
        if table[0] >> i & 1:
            result |= (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
    return result


def _funnel_left(low, high, count):
    return ((high.astype("u8") << 32 | low) << (count & 31) >> 32).astype("u4")


_PLAIN = {
    "mov": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "mul": np.multiply,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "setp.eq": np.equal,
    "setp.ne": np.not_equal,
    "setp.lt": np.less,
    "setp.le": np.less_equal,
    "setp.gt": np.greater,
    "setp.ge": np.greater_equal,
}
"""By the opcode without its type, which is that of every operand."""

_TYPED = {
    "div.u32": np.floor_divide,
    "rem.u32": np.remainder,
    "fma.rn.f32": _fused,
    "lop3.b32": _three_way,
    "shf.l.wrap.b32": _funnel_left,
    "bfe.u32": lambda a, start, length: a >> start & (1 << length) - 1,
    "cvt.f32.f16": lambda a: a.astype("f4"),
    "cvt.rn.f16.f32": lambda a: a.astype("f2"),
    "cvt.f32.bf16": lambda a: (a.astype("u4") << 16).view("f4"),
    "cvt.rn.bf16.f32": lambda a: np.where(np.isnan(a), 0x7FFF, _nearest_top_half(a)).astype("u2"),
}


def _nearest_top_half(value):
    bits = value.view("u4")
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def compute(name, modifiers, operands, read):
    """`read(operand, type)` gives an operand's value in every thread."""
    *options, kind = modifiers
    stem = ".".join([name, *options])
    if function := _TYPED.get(f"{stem}.{kind}") or _PLAIN.get(stem):
        return function(*(read(operand, kind) for operand in operands))
    if stem == "selp":
        return np.where(read(operands[2], "pred"), read(operands[0], kind), read(operands[1], kind))
    if stem in ("shl", "shr"):  # numpy, like PTX, shifts everything out by a count that is too big
        value, count = read(operands[0], kind), np.minimum(read(operands[1], "u32"), 64)
        return (np.left_shift if stem == "shl" else np.right_shift)(
            value, count.astype(value.dtype)
        )
    if stem in ("mul.wide", "mad.wide"):
        wide = f"{kind[0]}{2 * int(kind[1:])}"
        product = read(operands[0], kind).astype(TYPES[wide]) * read(operands[1], kind)
        return product + read(operands[2], wide) if name == "mad" else product
    if name == "cvt" and len(modifiers) == 2 and all(m[0] in "us" for m in modifiers):
        return read(operands[0], kind).astype(TYPES[options[0]])
    raise Fault(f"unknown instruction {stem}.{kind}")
