"""Decodes a PTX kernel, and runs it on interpreter.cpp.

It knows the instructions that the DSL emits for our kernel, and raises on any other. It also raises
on an access that is misaligned or leaves its tensor, a read of shared memory that was never
written, a write there that no barrier parts from another thread's access, an endless loop, and a
shuffle or barrier that some thread never reaches.
"""

import ctypes
import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from simt.program import COMPILER

ONES = 2**64 - 1
INTEGERS = {f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)}
WIDTHS = {**INTEGERS, "pred": 1, "f16": 16, "bf16": 16, "f32": 32}
ABSENT = 0, 0, 0
MAX_OPERANDS = 5


class Fault(Exception):
    """The kernel did something illegal, or something that this interpreter does not know."""


class Kernel:
    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        self.target = re.search(r"\.target (\w+)", text)[1]
        signature, attributes, body = re.search(
            r"\.entry \w+\((.*?)\)(.*?)\{(.*)\}", text, re.S
        ).groups()
        self.parameters = {
            name: int(bits) // 8 for bits, name in re.findall(r"\.param \.\w(\d+) (\w+)", signature)
        }
        self.max_threads = int(re.search(r"\.maxntid (\d+)", attributes)[1])
        self._values = dict.fromkeys(["%tid.x", "%ctaid.x", "%ntid.x", *self.parameters], 0)
        self._slots = {name: slot for slot, name in enumerate(self._values)}
        self._labels, self._families, self._shared_bytes = {}, {}, 0
        steps, self._statements = [], []
        for statement in re.sub(r"(\$\w+:)", r"\1;", body).split(";"):
            statement = statement.lstrip("{} \t\n").strip()
            found = self._parse(statement, len(steps))
            steps += found
            self._statements += [statement] * len(found)
        self._labels["end"] = len(steps)
        self._code = np.array([self._encode(*step) for step in steps], np.uint64)

    def run(self, blocks, threads, arguments, memory):
        """`arguments` are integers. `memory` is a list of uint8 arrays, at their own addresses."""
        given = dict(zip(self.parameters, arguments, strict=True)) | {"%ntid.x": threads}
        values = self._values | given
        registers = np.array([values[name] for name in self._slots], np.uint64)
        tensors = np.array([(t.ctypes.data, t.ctypes.data + len(t)) for t in memory], np.uint64)
        spans = [(array.ctypes.data, len(array)) for array in (self._code, registers, tensors)]
        launch = *itertools.chain(*spans), blocks, threads, self._shared_bytes
        if fault := _library().run((ctypes.c_uint64 * len(launch))(*launch)):
            step = r"step (\d+)"
            raise Fault(re.sub(step, lambda it: self._statements[int(it[1])], fault.decode()))

    def _parse(self, statement, place):
        """Notes a declaration, or returns the steps of an instruction, each with its guard."""
        if statement.endswith(":"):
            self._labels[statement[:-1]] = place
        elif found := re.fullmatch(r"\.reg\s+\.(\w+)\s+(.*)", statement):
            for name in re.sub(r"<\d+>", "", found[2]).split(","):
                self._families[name.strip()] = found[1]
        elif found := re.fullmatch(r"\.shared \.align \d+ \.b8 (\w+)\[(\d+)\]", statement):
            self._values[found[1]] = self._shared_bytes
            self._shared_bytes += int(found[2])
        elif statement and not statement.startswith(".pragma"):
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)
            if guard and opcode.startswith("bar."):
                raise Fault(f"unknown instruction {statement}")
            return [(guard, *step) for step in _steps(opcode, operands)]
        return []

    def _encode(self, guard, opcode, operands, number=0):
        """The fields of warp.h's Instruction."""
        number = self._labels[number] if opcode == "bra" else number % 2**64
        values = operands[1:] if opcode.startswith(("ld.", "st.")) else []
        size = WIDTHS[values[0][1]] // 8 if values else 0
        fields = [self._operand(guard.lstrip("!"), "pred") if guard else ABSENT]
        fields += [self._operand(*operand) for operand in operands]
        fields += [ABSENT] * (MAX_OPERANDS - len(operands))
        negated = bool(guard) and guard.startswith("!")
        return _operation(opcode), number, size, len(values), negated, *itertools.chain(*fields)

    def _operand(self, name, kind):
        if name not in self._values:
            self._values[name] = self._first_value(name)
        slot, top = self._slots.setdefault(name, len(self._slots)), 2 ** (WIDTHS[kind] - 1)
        return slot, 2 * top - 1, top if kind.startswith("s") else 0

    def _first_value(self, name):
        """A register that was never written is all ones, or false."""
        if re.match(r"-?\d", name):
            return int(re.sub("^0f", "0x", name), 0) % 2**64
        kind = self._families.get(name) or self._families.get(name.rstrip("0123456789"))
        if not kind and name != "_":
            raise Fault(f"unknown register {name}")
        return 0 if kind == "pred" else ONES


def _steps(opcode, operands):
    """An instruction as opcodes, their operands with a type each, and any target or offset."""
    name, *modifiers = opcode.split(".")
    if name in ("bra", "ret"):
        return [("bra", [], operands[0] if operands else "end")]
    if (opcode, operands) == ("bar.sync", ["0"]):
        return [(opcode, [])]
    kind = modifiers[-1]
    if kind not in WIDTHS or (name == "shfl" and operands[3:] != ["31", "-1"]):
        raise Fault(f"unknown instruction {opcode} {', '.join(operands)}")
    if opcode.startswith("ld.param."):
        return [("mov", [(operand.strip("[]"), kind) for operand in operands])]
    if name in ("ld", "st"):
        values, address = operands if name == "ld" else operands[::-1]
        base, _, offset = address.strip("[]").partition("+")
        base = base.strip(), "s32" if modifiers[0] == "shared" else "s64"
        return [(f"{name}.{modifiers[0]}", [base, *_members(values, kind)], int(offset or 0))]
    if name == "mov" and "{" in "".join(operands):
        return _moves_of_halves(*operands, kind)
    if name == "cvt" and set(modifiers) <= set(INTEGERS):
        opcode = "mov"
    return [(opcode, list(zip(operands, _types(name, modifiers), strict=False)))]


def _moves_of_halves(result, source, kind):
    half = WIDTHS[kind] // 2
    if source.startswith("{"):
        low, high = _members(source, f"b{half}")
        return [("mov.halves", [(result, kind), low, high, (str(half), "u32")])]
    low, high = _members(result, f"b{half}")
    return [("mov", [low, (source, kind)]), ("shr.i", [high, (source, kind), (str(half), "u32")])]


def _types(name, modifiers):
    """Of the result, and then of each source."""
    kind = modifiers[-1]
    if "wide" in modifiers:
        wide = f"{kind[0]}{2 * WIDTHS[kind]}"
        return wide, kind, kind, wide
    return {
        "cvt": modifiers[-2:],
        "setp": ("pred", kind, kind),
        "selp": (kind, kind, kind, "pred"),
        "shl": (kind, kind, "u32"),
        "shr": (kind, kind, "u32"),
    }.get(name, [kind] * MAX_OPERANDS)


def _members(operand, kind):
    return [(name.strip(), kind) for name in operand.strip("{}").split(",")]


@functools.cache
def _operation(opcode):
    """The number of the operation whose name is the nearest to the opcode."""
    names = list(itertools.takewhile(bool, map(_library().operation_name, itertools.count())))
    stem, _, kind = opcode.rpartition(".")
    candidates = [opcode, stem] if stem in ("mov", "selp") else [opcode]
    if kind in INTEGERS or kind == "pred":
        candidates += [f"{stem}.{kind[0]}", f"{stem}.i"]
    for candidate in map(str.encode, candidates):
        if candidate in names:
            return names.index(candidate)
    raise Fault(f"unknown instruction {opcode}")


@functools.cache
def _library():
    flags = "-std=c++20", "-O3", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing"
    flags += "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"
    with tempfile.TemporaryDirectory() as folder:
        source, file = Path(__file__).with_name("interpreter.cpp"), f"{folder}/interpreter.so"
        subprocess.run([COMPILER, *flags, source, "-o", file], check=True)
        library = ctypes.CDLL(file)
    library.run.restype = library.operation_name.restype = ctypes.c_char_p
    library.operation_name.argtypes = [ctypes.c_size_t]
    return library
