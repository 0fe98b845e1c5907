"""The support tables of docs/backends.md, from each backend's answers to a grid of calls.

A backend can answer only where its wheel and stand-ins are, so each suite checks its own rows.
With UPDATE_DOCS=1, it rewrites them first.
"""

import os
from itertools import groupby, product
from pathlib import Path

import torch

from bitlathe_core import contract
from bitlathe_core.format import WeightInfo
from bitlathe_core.tensors import dtype_name

PAGE = Path(__file__).parents[2] / "docs" / "backends.md"
LINEAR = "| backend | widths | x | scales | group sizes | `exact` |"
OTHERS = "| backend | embedding | dequantize | quantize | `matmul` | `scaled_matmul` | `mul` |"

SIZE, ROWS = 1536, (1, 512)
WIDTHS, GROUPS = tuple(range(1, 9)), (16, 32, 48, 64, 128, None)
FLOATS = torch.float32, torch.bfloat16, torch.float16
DENSE = *FLOATS, torch.float64
MUL = *DENSE, torch.int32, torch.bool, torch.complex64
SCHEMES = {
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "mxfp8": torch.float8_e4m3fn,
    "nvfp4": torch.float4_e2m1fn_x2,
}


class Answers:
    """What one backend takes. `device` is that of its tensors, which on a stand-in is the CPU."""

    def __init__(self, backend, device):
        self.backend, self.device = backend, torch.device(device)

    def takes(self, kind, *fields):
        return kind.operation in self.backend.operations and isinstance(
            self.backend.select(kind(self.device, *fields)), contract.Kernel
        )

    def linear(self, bits, dtype, scales, group, exact):
        weight = WeightInfo(SIZE, SIZE, bits, group, scales)
        return all(self.takes(contract.LinearCall, dtype, rows, weight, exact) for rows in ROWS)

    def embedding(self, bits, dtype, scales, group):
        weight = WeightInfo(SIZE, SIZE, bits, group, scales)
        return self.takes(contract.EmbeddingCall, dtype, weight)

    def dequantize(self, bits, dtype, scales, group):
        weight = WeightInfo(SIZE, SIZE, bits, group, scales)
        return self.takes(contract.DequantizeCall, dtype, weight)

    def quantize(self, bits, scales, group):
        return self.takes(contract.QuantizeCall, WeightInfo(SIZE, SIZE, bits, group, scales))

    def matmul(self, dtype):
        form = None, SIZE, SIZE, SIZE, False, True, True, "gelu"
        return self.takes(contract.MatmulCall, dtype, *form)

    def scaled_matmul(self, scheme):
        blocks = SIZE // contract.SCALE_BLOCKS.get(scheme, SIZE)
        dtypes = torch.bfloat16, scheme, SCHEMES[scheme], SCHEMES[scheme]
        form = SIZE, SIZE, SIZE, False, True, (SIZE, blocks), (blocks, SIZE), None
        return self.takes(contract.ScaledMatmulCall, *dtypes, *form)

    def mul(self, dtype):
        return self.takes(contract.MulCall, dtype, dtype, dtype)

    def linear_rows(self):
        return describe(self.linear, WIDTHS, FLOATS, FLOATS, GROUPS, (False, True))

    def other_rows(self):
        cells = (
            describe(self.embedding, WIDTHS, FLOATS, FLOATS, GROUPS),
            describe(self.dequantize, WIDTHS, FLOATS, FLOATS, GROUPS),
            describe(self.quantize, WIDTHS, (torch.float32, torch.float16), GROUPS),
            describe(self.matmul, DENSE),
            describe(self.scaled_matmul, tuple(SCHEMES)),
            describe(self.mul, MUL),
        )
        return [list(map(in_one_cell, cells))]


def describe(takes, *axes):
    """Rows with a cell for each axis. Every combination of the values in a row is taken."""
    taken = [point for point in product(*axes) if takes(*point)]
    return [list(map(cell, box, axes)) for box in boxes(taken)]


def boxes(points):
    """Splits points in the grid's order into as few products as that order allows."""
    if points == [()]:
        return [()]
    alike = {}
    for value, run in groupby(points, key=lambda point: point[0]):
        alike.setdefault(tuple(point[1:] for point in run), []).append(value)
    return [(tuple(values), *box) for rest, values in alike.items() for box in boxes(list(rest))]


def cell(values, axis):
    if values == axis:
        return "all"
    return ", ".join(dtype_name(v) if isinstance(v, torch.dtype) else str(v) for v in values)


def in_one_cell(rows):
    if any(set(row) == {"all"} for row in rows):
        return "all"
    return "; ".join(map(" / ".join, rows)) or "no"


def table(lines, header):
    """The numbers of the lines under a header."""
    first = lines.index(header) + 2
    return range(first, lines.index("", first))


def check(backends, device):
    """`backends` has an instance for each kind of hardware, under the words for that kind."""
    (name,) = {backend.name for backend in backends.values()}
    for header, rows_of in ((LINEAR, Answers.linear_rows), (OTHERS, Answers.other_rows)):
        wanted = [
            f"| {' | '.join([f'`{name}` {hardware}'.strip(), *row])} |"
            for hardware, backend in backends.items()
            for row in rows_of(Answers(backend, device))
        ]
        lines = PAGE.read_text(encoding="utf-8").split("\n")
        numbers = table(lines, header)
        own = [number for number in numbers if lines[number].startswith(f"| `{name}`")]
        if os.environ.get("UPDATE_DOCS") == "1":
            lines = [line for number, line in enumerate(lines) if number not in own]
            first = min(own, default=numbers.stop)
            lines[first:first] = wanted
            PAGE.write_text("\n".join(lines), encoding="utf-8", newline="\n")
        else:
            found = [lines[number] for number in own]
            assert found == wanted, "\n".join(
                [f"{PAGE.name} has", *found, "UPDATE_DOCS=1 rewrites that as", *wanted]
            )
