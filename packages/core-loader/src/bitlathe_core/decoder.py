"""A model's generation step as data, which a backend runs in one call.

A `Program` is a list of operations on one float32 matrix with a row for each token. Each operand is
a range of its columns, so a fused projection needs no splitting. The operations refer to the
model's own weights. A `Step` has all that differs from one call to the next.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bitlathe_core.contract import Call, Layout, Parts
from bitlathe_core.format import FLOAT_DTYPES, WeightInfo

__all__ = [
    "PAGE",
    "Activation",
    "Add",
    "Attention",
    "CacheOverflow",
    "CacheShape",
    "Columns",
    "DecodeCall",
    "Experts",
    "Gate",
    "Operation",
    "Program",
    "Project",
    "Projection",
    "Quantized",
    "RmsNorm",
    "Rope",
    "Rotation",
    "Sequence",
    "Step",
    "Weight",
]

PAGE = 64
"""The positions in one page of a cache."""

Activation = Literal["silu", "gelu_tanh"]


class Columns(NamedTuple):
    start: int
    width: int

    @property
    def end(self) -> int:
        return self.start + self.width

    def split(self, *widths: int) -> list[Columns]:
        return [Columns(self.start + sum(widths[:i]), width) for i, width in enumerate(widths)]


@dataclass(frozen=True, eq=False)
class Quantized:
    info: WeightInfo
    layout: Layout
    parts: Parts
    perm: Tensor | None = None
    """int32 [K]. Stored column j multiplies input `perm[j]`."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.info.n, self.info.k


Weight = Quantized | Tensor
"""[N, K]. Every tensor of a program is contiguous."""


class RmsNorm(NamedTuple):
    """Normalizes each `len(weight)` columns of x, and multiplies them by `offset + weight`."""

    x: Columns
    out: Columns
    weight: Tensor
    epsilon: float
    offset: float = 0.0


class Projection(NamedTuple):
    """`x @ weight.T + bias`. With a factor, as for a residual, `out` gains that multiple of it."""

    x: Columns
    out: Columns
    weight: Weight
    bias: Tensor | None = None
    factor: float | None = None


class Project(NamedTuple):
    """Projections that run at once. None writes what another reads or writes."""

    projections: tuple[Projection, ...]


class Rope(NamedTuple):
    """Turns the pairs (i, F + i) of each head in place, by a step's rotation of F frequencies."""

    x: Columns
    head_dim: int
    rotation: int = 0


class Attention(NamedTuple):
    """Adds the keys and values to a layer of the cache, and attends causally.

    Consecutive queries share a head of the cache. A query that sees nothing gives zeros.
    """

    queries: Columns
    keys: Columns
    values: Columns
    out: Columns
    layer: int
    scale: float
    window: int | None = None
    """How many positions a query sees, its own among them."""


class Gate(NamedTuple):
    """`activation(x) * up`"""

    x: Columns
    up: Columns
    out: Columns
    activation: Activation


class Experts(NamedTuple):
    """The sum of the `top_k` experts' gated MLPs, weighted by the softmax of the logits."""

    x: Columns
    logits: Columns
    out: Columns
    gate_up: tuple[Weight, ...]
    down: tuple[Weight, ...]
    top_k: int
    normalize: bool
    """Whether the chosen weights are scaled to add up to 1."""
    activation: Activation


class Add(NamedTuple):
    """`out += x`"""

    x: Columns
    out: Columns


Operation = RmsNorm | Project | Rope | Attention | Gate | Experts | Add


class CacheShape(NamedTuple):
    layers: int
    heads: int
    head_dim: int

    @property
    def page(self) -> tuple[int, int, int, int]:
        """[layers, heads, keys then values, PAGE * width], where the width is padded to 16."""
        return self.layers, self.heads, 2, PAGE * -(-self.head_dim // 16) * 16

    def views(self, page: Tensor) -> tuple[Tensor, Tensor]:
        """A page's keys and values, as [layers, heads, PAGE, head_dim]. Keys are transposed."""
        keys = page[:, :, 0].unflatten(-1, (-1, PAGE)).mT
        values = page[:, :, 1].unflatten(-1, (PAGE, -1))
        return keys[..., : self.head_dim], values[..., : self.head_dim]


class Rotation(NamedTuple):
    frequencies: Tensor
    scaling: float = 1.0
    """Of the cosines and sines."""


class Sequence(NamedTuple):
    tokens: int
    """How many rows of the step are its own."""
    past: int
    """How many positions precede the step. Later ones, and those before a window, hold anything."""
    pages: list[Tensor]
    """Enough for `past + tokens`, all float16 or all float32."""
    mask: Tensor | None = None
    """bool [past + tokens], false at each position that no query sees."""


class Step(NamedTuple):
    """The sequences take their rows in order. A program with no Attention or Rope needs none."""

    sequences: list[Sequence]
    positions: list[int]
    """Of each row, for Rope."""
    rotations: list[Rotation]


class CacheOverflow(ArithmeticError):
    """A key or a value is too large or too small for float16 pages. Run again with float32."""


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Raises ValueError unless every operand fits, so a backend need not check sizes."""

    operations: tuple[Operation, ...]
    input: Columns
    output: Columns
    cache: CacheShape | None = None

    def __post_init__(self) -> None:
        for operation in self.operations:
            if not _fits(operation, self.cache):
                kind = type(operation).__name__
                raise ValueError(f"decode: the operands of a {kind} do not fit each other")
        if not all(it.start >= 0 < it.width for it in self._operands()):
            raise ValueError("decode: every operand needs one or more columns")

    def __repr__(self) -> str:
        return f"Program({len(self.operations)} operations, cache={self.cache})"

    def _operands(self) -> Iterator[Columns]:
        yield from (self.input, self.output)
        for operation in self.operations:
            for part in operation.projections if isinstance(operation, Project) else [operation]:
                yield from (field for field in part if isinstance(field, Columns))

    @cached_property
    def columns(self) -> int:
        return max(operand.end for operand in self._operands())

    @cached_property
    def _ropes(self) -> set[tuple[int, int]]:
        return {(it.rotation, it.head_dim) for it in self.operations if isinstance(it, Rope)}

    @cached_property
    def rotations(self) -> list[int]:
        """Those of a step that it uses."""
        return sorted({index for index, _ in self._ropes})

    def weights(self) -> Iterator[Weight]:
        for operation in self.operations:
            if isinstance(operation, Project):
                yield from (projection.weight for projection in operation.projections)
            elif isinstance(operation, Experts):
                yield from (*operation.gate_up, *operation.down)

    def check(self, rows: int, step: Step) -> None:
        """Raises ValueError unless the step fits. A backend calls it before native code runs."""
        if self._ropes and len(step.positions) != rows:
            raise ValueError(f"decode: {rows} rows have {len(step.positions)} positions")
        for index, head_dim in self._ropes:
            found = step.rotations[index].frequencies if index < len(step.rotations) else None
            if found is None or not _is_floats(found, 1) or 2 * len(found) > head_dim:
                raise ValueError(f"decode: rotation {index} needs 1 to {head_dim // 2} frequencies")
        if self.cache is None:
            return
        if sum(sequence.tokens for sequence in step.sequences) != rows:
            raise ValueError(f"decode: the sequences' tokens do not add up to {rows} rows")
        kinds = set()
        for tokens, past, pages, mask in step.sequences:
            if tokens < 1 or past < 0 or len(pages) * PAGE < past + tokens:
                raise ValueError(f"decode: {len(pages)} pages cannot take {past} + {tokens} tokens")
            if mask is not None and (mask.dtype, mask.shape) != (torch.bool, (past + tokens,)):
                raise ValueError(f"decode: a mask must be bool [{past + tokens}]")
            kinds |= {(page.dtype, page.shape) for page in pages}
        shape = torch.Size(self.cache.page)
        if kinds not in ({(torch.float16, shape)}, {(torch.float32, shape)}):
            raise ValueError(f"decode: pages must be {list(shape)}, all float16 or all float32")


@dataclass(frozen=True)
class DecodeCall(Call):
    """`run(x, step)` returns the program's output as a contiguous [rows, width] tensor of `dtype`.

    x is a contiguous [rows, width] tensor of `dtype`, with one row or more. The kernel writes the
    step's positions of the pages, and may raise CacheOverflow. Threads may run it at once. Unlike
    other calls this one holds weights, so its answer is not cached.
    """

    operation = "decode"
    dtype: torch.dtype
    exact: bool
    program: Program


def _is_floats(tensor: Tensor, ndim: int) -> bool:
    return tensor.dtype in FLOAT_DTYPES and tensor.ndim == ndim and tensor.numel() > 0


def _is_weight(weight: Weight, n: int, k: int) -> bool:
    if not isinstance(weight, Quantized):
        return _is_floats(weight, 2) and weight.shape == (n, k)
    perm = weight.perm
    return weight.shape == (n, k) and (
        perm is None
        or (
            (perm.dtype, perm.shape) == (torch.int32, (k,))
            and bool(((perm >= 0) & (perm < k)).all())
        )
    )


def _apart(a: Columns, b: Columns) -> bool:
    return a.end <= b.start or b.end <= a.start


def _fits(operation: Operation, cache: CacheShape | None) -> bool:
    match operation:
        case RmsNorm(x, out, weight):
            return _is_floats(weight, 1) and x.width == out.width and x.width % len(weight) == 0
        case Project(projections):
            return (
                all(_is_weight(it.weight, it.out.width, it.x.width) for it in projections)
                and all(
                    it.bias is None or (_is_floats(it.bias, 1) and len(it.bias) == it.out.width)
                    for it in projections
                )
                and all(_apart(a.out, b.x) for a in projections for b in projections)
                and all(_apart(a.out, b.out) for a, b in combinations(projections, 2))
            )
        case Rope(x, head_dim, rotation):
            return rotation >= 0 < head_dim and x.width % head_dim == 0
        case Attention(queries, keys, values, out, layer, _, window):
            return (
                cache is not None
                and 0 <= layer < cache.layers
                and min(cache) > 0
                and keys.width == values.width == cache.heads * cache.head_dim
                and queries.width == out.width
                and queries.width % keys.width == 0
                and (window is None or window > 0)
            )
        case Gate(x, up, out):
            return x.width == up.width == out.width
        case Experts(x, logits, out, gate_up, down, top_k):
            return (
                0 < top_k <= logits.width == len(gate_up) == len(down)
                and all(_is_weight(it, out.width, down[0].shape[-1]) for it in down)
                and all(_is_weight(it, 2 * down[0].shape[-1], x.width) for it in gate_up)
            )
        case Add(x, out):
            return x.width == out.width
    return False
