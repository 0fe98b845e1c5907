"""The launches of each of a program's operations, on the columns of one matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from bitlathe_core import decoder as ops
from bitlathe_cuda._compiler import Variant
from bitlathe_cuda._decoder import products
from bitlathe_cuda._decoder.recording import THREADS, Matrix, Recording
from bitlathe_cuda._signatures import ACTIVATIONS, TYPES

# As in _device/attention.cu.
_SPLITS, _BLOCK_HEADS = 16, 4
_ATTENTION_SHARED_BYTES = 4 * _BLOCK_HEADS * (4 * THREADS + ops.PAGE + 1)
_ATTENTION_ROWS = 64
"""Of one launch, which bounds the memory of the splits' results."""
_LONGEST_WINDOW = 2**32 - 1


def record(rec: Recording, matrix: Matrix) -> None:
    for op in _joined(rec.call.program.operations):
        LOWERINGS[type(op)](rec, matrix, op)


def _joined(operations: Iterable[ops.Operation]) -> list[ops.Operation]:
    """With one Rope for queries and keys that lie side by side."""
    joined: list[ops.Operation] = []
    for op in operations:
        last = joined[-1] if joined else None
        if (
            isinstance(op, ops.Rope)
            and isinstance(last, ops.Rope)
            and (last.x.end, *last[1:]) == (op.x.start, *op[1:])
        ):
            joined[-1] = last._replace(x=ops.Columns(last.x.start, last.x.width + op.x.width))
        else:
            joined.append(op)
    return joined


def _parts(matrix: Matrix, *operands: ops.Columns) -> list[int]:
    return [field for columns in operands for field in matrix.part(columns)]


def _embed(rec: Recording, matrix: Matrix, op: ops.Embed) -> None:
    weight = rec.weights.place(op.weight)
    rec.by_values("embed", op.out.width, *matrix.part(op.out), *weight.argument(), *weight.format)


def _rms_norm(rec: Recording, matrix: Matrix, op: ops.RmsNorm) -> None:
    size = len(op.weight)
    warps = min(-(-size // 128), 16)
    fields = *_parts(matrix, op.x, op.out), *rec.weights.vector(op.weight), size
    units = rec.rows * op.x.width // size
    rec.by_units(
        "rms_norm",
        units,
        *fields,
        op.epsilon,
        op.offset,
        threads=32 * warps,
        shared_bytes=4 * warps,
    )


def _rope(rec: Recording, matrix: Matrix, op: ops.Rope) -> None:
    rec.by_values("rope", op.x.width // 2, *matrix.part(op.x), op.head_dim, op.rotation)


def _temperature(rec: Recording, matrix: Matrix, op: ops.Temperature) -> None:
    rec.by_values("temperature", op.x.width, *matrix.part(op.x), op.period, op.growth)


def _attention(rec: Recording, matrix: Matrix, op: ops.Attention) -> None:
    cache = rec.call.program.cache
    state, place = cache.layers[op.layer], cache.places[op.layer]
    assert isinstance(state, ops.KeysValues)
    window = min(state.window or _LONGEST_WINDOW, _LONGEST_WINDOW)
    layer = place.offset, place.kind, state.heads, state.head_dim, window
    remember, attend, merge = (
        Variant(kernel, type=TYPES[cache.dtype]) for kernel in ("remember", "attend", "merge")
    )
    if op.keys and op.values:
        new = _parts(matrix, op.keys, op.values)
        rec.by_units(remember, 2 * rec.rows * state.heads, *new, *layer, threads=32)

    heads, rows = op.queries.width // state.head_dim, min(rec.rows, _ATTENTION_ROWS)
    partials = rec.buffer("splits", rows * heads * _SPLITS * (state.head_dim + 2))
    operands = *_parts(matrix, op.queries, op.out), *rec.weights.vector(op.sinks), partials, *layer
    units = rows * _SPLITS * state.heads * -(-heads // state.heads // _BLOCK_HEADS)
    shared_bytes = _ATTENTION_SHARED_BYTES + 4 * _BLOCK_HEADS * state.head_dim
    for first in range(0, rec.rows, rows):
        fields = *operands, first, rows, op.scale, op.cap or 0
        rec.by_units(attend, units, *fields, shared_bytes=shared_bytes)
        rec.by_units(merge, rows * -(-op.out.width // THREADS), *fields)


def _place(rec: Recording, layer: int) -> tuple[int, int, int]:
    cache = rec.call.program.cache
    return cache.places[layer].offset, cache.places[layer].log_offset, cache.log_bytes


def _convolve(rec: Recording, matrix: Matrix, op: ops.Convolve) -> None:
    vectors = *rec.weights.vector(op.weight), *rec.weights.vector(op.bias)
    fields = *_parts(matrix, op.x, op.out), *vectors, *_place(rec, op.layer)
    rec.by_values(
        "convolve", op.x.width, *fields, op.weight.shape[1] - 1, ACTIVATIONS[op.activation]
    )


def _delta_rule(rec: Recording, matrix: Matrix, op: ops.DeltaRule) -> None:
    state = rec.call.program.cache.layers[op.layer]
    assert isinstance(state, ops.DeltaState)
    vectors = *rec.weights.vector(op.log_rates), *rec.weights.vector(op.decay_bias)
    fields = *_parts(matrix, *op[:6]), *vectors, *_place(rec, op.layer), *state[2:]
    units = rec.rows * state.heads * -(-state.value_dim // ops.STRIP)
    shared_bytes = 4 * (4 * THREADS + state.key_dim * ops.STRIP)
    rec.by_units("delta_rule", units, *fields, shared_bytes=shared_bytes)


def _gate(rec: Recording, matrix: Matrix, op: ops.Gate) -> None:
    operands = _parts(matrix, op.x, op.up, op.out)
    rec.by_values("gate", op.out.width, *operands, ACTIVATIONS[op.activation])


def _add(rec: Recording, matrix: Matrix, op: ops.Add) -> None:
    rec.by_values("scale", op.x.width, *_parts(matrix, op.x, op.out), 0, 0, 0, op.factor, True)


def _scale(rec: Recording, matrix: Matrix, op: ops.Scale) -> None:
    weight = *rec.weights.vector(op.weight), op.weight is not None and len(op.weight) > 1
    rec.by_values("scale", op.x.width, *_parts(matrix, op.x, op.out), *weight, op.factor, False)


def _gather(rec: Recording, matrix: Matrix, op: ops.Gather) -> None:
    rec.by_values("gather", op.out.width, *_parts(matrix, op.x, op.out), op.run, op.stride)


def _clear_padding(rec: Recording, matrix: Matrix, op: ops.ClearPadding) -> None:
    rec.by_values("clear_padding", op.x.width, *matrix.part(op.x))


LOWERINGS: dict[type, Callable[[Recording, Matrix, Any], None]] = {
    ops.Embed: _embed,
    ops.RmsNorm: _rms_norm,
    ops.Project: products.project,
    ops.Rope: _rope,
    ops.Temperature: _temperature,
    ops.Attention: _attention,
    ops.Convolve: _convolve,
    ops.DeltaRule: _delta_rule,
    ops.Gate: _gate,
    ops.Experts: products.experts,
    ops.Add: _add,
    ops.Scale: _scale,
    ops.Gather: _gather,
    ops.ClearPadding: _clear_padding,
}
