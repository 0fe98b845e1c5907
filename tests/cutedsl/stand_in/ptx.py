"""Executes a PTX kernel with numpy, thousands of threads at a time.

It knows the instructions that the DSL emits for our kernel, and raises on any other. It also raises
on an access that is misaligned or leaves its tensor, a read of shared memory that no barrier orders
after its write, and a shuffle or barrier that some thread never reaches.
"""

import re
from typing import NamedTuple

import numpy as np
from cutedsl.stand_in.ptx_arithmetic import TYPES, Fault, compute

WARP = 32
BATCH = 4096
"""Threads that run together. Each register is an array of this length."""
UNWRITTEN, PUBLISHED = -1, -2


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]


class Kernel:
    def __init__(self, text):
        text = re.sub(r"//.*", "", text)
        self.target = re.search(r"\.target (\w+)", text)[1]
        self.name, signature, attributes, body = re.search(
            r"\.entry (\w+)\((.*?)\)(.*?)\{(.*)\}", text, re.S
        ).groups()
        self.parameters = {
            name: int(bits) // 8 for bits, name in re.findall(r"\.param \.\w(\d+) (\w+)", signature)
        }
        self.max_threads = int(re.search(r"\.maxntid (\d+)", attributes)[1])
        self.code, self.labels, self.register_types = [], {}, {}
        self.shared_symbols, self.shared_bytes = {}, 0
        for statement in re.sub(r"(\$\w+:)", r"\1;", body).split(";"):
            self._parse(statement.lstrip("{} \t\n").strip())

    def _parse(self, statement):
        if statement.endswith(":"):
            self.labels[statement[:-1]] = len(self.code)
        elif found := re.fullmatch(r"\.reg\s+\.(\w+)\s+(.*)", statement):
            for name in re.sub(r"<\d+>", "", found[2]).split(","):
                self.register_types[name.strip()] = TYPES[found[1]]
        elif found := re.fullmatch(r"\.shared \.align \d+ \.b8 (\w+)\[(\d+)\]", statement):
            self.shared_symbols[found[1]] = self.shared_bytes
            self.shared_bytes += int(found[2])
        elif statement and not statement.startswith(".pragma"):
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
            name, *modifiers = opcode.split(".")
            operands = re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)
            self.code.append(Instruction(guard, name, modifiers, operands))

    def run(self, blocks, threads, arguments, memory):
        """`arguments` are integers. `memory` is a list of uint8 arrays, at their own addresses."""
        step = max(1, BATCH // threads)
        with np.errstate(all="ignore"):
            for first in range(0, blocks, step):
                indices = range(first, min(blocks, first + step))
                _Batch(self, indices, threads, arguments, memory).run()


class _Batch:
    """Some blocks. Of threads that have diverged, those furthest behind in the code run first."""

    def __init__(self, kernel, blocks, threads, arguments, memory):
        self.kernel, self.threads, self.memory = kernel, threads, memory
        self.size = len(blocks) * threads
        self.block, self.thread = np.divmod(np.arange(self.size, dtype=np.uint32), threads)
        self.constants = dict(zip(kernel.parameters, arguments, strict=True))
        self.constants |= kernel.shared_symbols
        self.registers = {
            "%tid.x": self.thread,
            "%ntid.x": np.full(self.size, threads, np.uint32),
            "%ctaid.x": self.block + blocks.start,
        }
        self.shared = np.zeros((len(blocks), kernel.shared_bytes), np.uint8)
        self.writer = np.full(self.shared.shape, UNWRITTEN)

    def run(self):
        end = len(self.kernel.code)
        self.places, self.waiting = np.zeros(self.size, int), np.zeros(self.size, bool)
        while (self.places < end).any():
            place = self.places[~self.waiting].min(initial=end)
            if place == end:
                raise Fault("deadlock: some threads never reach a shuffle or barrier")
            self._run_from(place)

    def _run_from(self, place):
        """Runs the threads at that place until they branch, have to wait, or may meet others."""
        code, joins = self.kernel.code, set(self.kernel.labels.values())
        here = self.places == place
        self.waiting[here] = False
        while True:
            guard, name, modifiers, operands = code[place]
            active = here
            if guard:
                active = here & (self.read(guard.lstrip("!"), "pred") != guard.startswith("!"))
            if name in ("bra", "ret"):
                self.places[here] = place + 1
                self.places[active] = self.kernel.labels[operands[0]] if operands else len(code)
                return
            if name in ("shfl", "bar"):
                team = WARP if name == "shfl" else self.threads
                present = active.reshape(-1, team)
                if (early := active & ~present.all(1).repeat(team)).any():
                    self.places[here], self.waiting[early] = place, True
                    here = active = here & ~early
            if active.any():
                self.active, self.everyone = active, active.all()
                self._execute(name, modifiers, operands)
            place += 1
            if place in joins or not here.any():
                self.places[here] = place
                return

    def _execute(self, name, modifiers, operands):
        kind = modifiers[-1]
        if name == "ld" and modifiers[0] == "param":
            self.write(operands[0], self.read(operands[1].strip("[]"), kind))
        elif name in ("ld", "st"):
            values, address = operands if name == "ld" else operands[::-1]
            self._access(name == "ld", modifiers[0], kind, _members(values), address)
        elif (name, *modifiers, *operands) == ("bar", "sync", "0"):
            arrived = self.active[:: self.threads, None]
            self.writer[arrived & (self.writer >= 0)] = PUBLISHED
        elif (name, *modifiers, *operands[3:]) == ("shfl", "sync", "bfly", "b32", "31", "-1"):
            partner = np.arange(self.size) ^ (int(operands[2]) % WARP)
            self.write(operands[0], self.read(operands[1], kind)[partner])
        elif name == "mov" and operands[0].startswith("{"):
            names = _members(operands[0])
            parts = self.read(operands[1], kind).view(f"u{TYPES[kind].itemsize // len(names)}")
            for i, register in enumerate(names):
                self.write(register, parts[i :: len(names)].copy())
        elif name == "mov" and operands[1].startswith("{"):
            names = _members(operands[1])
            parts = [self.read(part, f"b{int(kind[1:]) // len(names)}") for part in names]
            self.write(operands[0], np.stack(parts, 1).view(TYPES[kind])[:, 0])
        else:
            self.write(operands[0], compute(name, modifiers, operands[1:], self.read))

    def read(self, operand, kind):
        """An operand's value in every thread. A register that was never written is all ones."""
        dtype = TYPES[kind]
        if (value := self.registers.get(operand)) is not None:
            if value.itemsize == dtype.itemsize:
                return value.view(dtype)
            return value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}").view(dtype)
        if operand in self.constants:
            number = self.constants[operand]
        elif operand.startswith("%") or operand in self.kernel.register_types:
            number = -1 if self._type_of(operand) != TYPES["pred"] else 0
        else:
            number = int(operand.replace("0f", "0x", 1) if operand[:2] == "0f" else operand, 0)
        bits = number % 256**dtype.itemsize if kind != "pred" else number != 0
        return np.full(self.size, bits, f"u{dtype.itemsize}").view(dtype)

    def write(self, register, value):
        if register == "_":
            return
        width = self._type_of(register).itemsize
        if value.itemsize < width:  # a narrow load or conversion is extended by its own sign
            value = value.astype(f"{value.dtype.kind}{width}")
        if not self.everyone:
            kind = "pred" if value.dtype == bool else f"b{8 * width}"
            value = np.where(self.active, value.view(TYPES[kind]), self.read(register, kind))
        self.registers[register] = value

    def _type_of(self, register):
        types = self.kernel.register_types
        family = register if register in types else register.rstrip("0123456789")
        if family not in types:
            raise Fault(f"unknown register {register}")
        return types[family]

    def _access(self, loading, space, kind, registers, address):
        dtype = TYPES[kind]
        length = dtype.itemsize * len(registers)
        base, _, offset = address.strip("[]").partition("+")
        places = self.read(base.strip(), {"global": "s64", "shared": "s32"}[space])[self.active]
        places = places.astype(np.int64) + int(offset or 0)
        if (places % length).any():
            raise Fault(f"misaligned access of {length} bytes at {address}")
        if space == "shared":
            memory, places = self._in_shared(loading, places, length)
        else:
            memory, places = self._in_global(places, length)
        values = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)
        places //= dtype.itemsize
        for i, register in enumerate(registers):
            if loading:
                loaded = np.zeros(self.size, dtype)
                loaded[self.active] = values[places + i]
                self.write(register, loaded)
            else:
                values[places + i] = self.read(register, kind)[self.active]

    def _in_global(self, places, length):
        low, high = places.min(), places.max() + length
        for tensor in self.memory:
            start = tensor.ctypes.data
            if start <= low and high <= start + len(tensor):
                return tensor[low - start :], places - low
        raise Fault(f"out of bounds: no tensor holds the addresses from {low:#x} to {high:#x}")

    def _in_shared(self, loading, places, length):
        if places.min() < 0 or places.max() + length > self.kernel.shared_bytes:
            raise Fault("out of bounds in shared memory")
        block, thread = self.block[self.active], self.thread[self.active, None]
        touched = block[:, None], places[:, None] + np.arange(length)
        if not loading:
            self.writer[touched] = thread
        elif ((self.writer[touched] != PUBLISHED) & (self.writer[touched] != thread)).any():
            raise Fault("a race: shared memory is read with no barrier since its write, if any")
        return self.shared.reshape(-1), block * self.kernel.shared_bytes + places


def _members(operand):
    return [name.strip() for name in operand.strip("{}").split(",")]
