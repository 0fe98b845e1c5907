"""What the decoder's kernels cannot run."""

from __future__ import annotations

from collections.abc import Iterator

from bitlathe_core import decoder as ops
from bitlathe_cuda._decoder.weights import kind_of
from bitlathe_cuda._kernels import MAX_K

_MOST_HEAD_DIM = 512
"""A block of 128 threads has four columns for each."""
_MOST_EXPERTS = 8192


def exceeded(program: ops.Program) -> Iterator[str]:
    if (size := max([program.columns, *(max(it.shape) for it in program.weights())])) > MAX_K:
        yield f"a width of {size}; it takes up to {MAX_K}"
    for layer in program.cache.layers:
        size = getattr(layer, "head_dim", 0) or getattr(layer, "key_dim", 0)
        if size > _MOST_HEAD_DIM:
            yield f"heads of {size}; it takes up to {_MOST_HEAD_DIM}"
    for op in program.operations:
        if isinstance(op, ops.Experts):
            if len(op.down) > _MOST_EXPERTS:
                yield f"{len(op.down)} experts; it takes up to {_MOST_EXPERTS}"
            if any(len(set(map(kind_of, weights))) > 1 for weights in (op.gate_up, op.down)):
                yield "experts of several formats in one layer; it takes one"
        elif isinstance(op, ops.Gate) and _overlaps(op.x, op.out):
            yield "a Gate that overwrites its own single gate"
        elif isinstance(op, ops.Attention) and _overlaps(op.queries, op.out):
            yield "an Attention that overwrites a part of its queries"


def _overlaps(x: ops.Columns, out: ops.Columns) -> bool:
    return x != out and not x.is_apart_from(out)
