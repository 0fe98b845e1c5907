"""The launches of the decoder's products: projections, experts and the head."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe_core import decoder as ops
from bitlathe_core.contract import LinearCall
from bitlathe_core.format import WeightInfo
from bitlathe_cuda import _launches
from bitlathe_cuda._compiler import Variant
from bitlathe_cuda._cublaslt import ALIGNMENT
from bitlathe_cuda._decoder import table
from bitlathe_cuda._decoder.recording import THREADS, Matrix, Recording
from bitlathe_cuda._decoder.weights import Placed
from bitlathe_cuda._signatures import ACTIVATIONS, PROJECTIONS_PER_LAUNCH, TYPES

_FLOAT_ROWS, _FLOAT_OUTPUTS, _FLOAT_SHARED_BYTES = 8, 16, 8 * 16 * 33 * 4
"""Of a block of _device/floats.cu."""


class Product(NamedTuple):
    x: Matrix
    out: Matrix
    weight: Placed
    bias: Tensor | None
    factor: float = 1.0
    adds: bool = False


class _Blocks(NamedTuple):
    """How one launch cuts up its products."""

    variant: Variant
    threads: int
    shared_bytes: int
    warp_bytes: int
    rows: int
    outputs: int
    """Of each block."""


def _blocks(rec: Recording, kernel: str, kind: WeightInfo, top_k: int, experts: int) -> _Blocks:
    if not kind.bits:
        variant = Variant(f"{kernel}_floats", scale_type=TYPES[kind.scale_dtype])
        return _Blocks(variant, THREADS, _FLOAT_SHARED_BYTES, 0, _FLOAT_ROWS, _FLOAT_OUTPUTS)
    # Four sizes stand for all, so that few variants are compiled, and a short test meets them all.
    rows = next((size for size in (8, 16, 32) if rec.rows <= size), 256)
    call = LinearCall(rec.call.device, torch.float32, rows * top_k, kind, rec.call.exact)
    launch = _launches.steady(call, rec.gpu.multiprocessors, rec.gpu.shared_bytes, experts)
    variant = launch.variant._replace(kernel=kernel)
    shape = 8 * variant.row_tiles, 16 * variant.tiles
    return _Blocks(variant, 32 * launch.warps, launch.shared_bytes, launch.warp_bytes, *shape)


def _fields(rec: Recording, it: Product, blocks: _Blocks, row_blocks: int) -> tuple[float, ...]:
    """The kernels' struct LinearArguments."""
    bias, bias_type = rec.weights.vector(it.bias)
    addresses, weight = (it.x.address, bias, it.out.address), it.weight.argument(it.out.width)
    sizes = 0, it.x.pitch, it.out.pitch, blocks.warp_bytes, row_blocks
    return *addresses, *weight, *sizes, bias_type, it.adds, it.factor


def _multiply(rec: Recording, count: int, products: Sequence[Product]) -> None:
    """Of weights that differ only in their outputs. `count` is the word that counts the rows."""
    kind = products[0].weight.kind._replace(n=sum(it.weight.kind.n for it in products))
    blocks = _blocks(rec, "project", kind, 1, 1)
    across = -(-rec.rows // blocks.rows)
    parts = [_fields(rec, it, blocks, across) for it in products]
    starts = [0, *accumulate(across * -(-it.out.width // blocks.outputs) for it in products)]
    unused = PROJECTIONS_PER_LAUNCH - len(parts)
    fields = [field for part in parts for field in part] + [0] * (len(parts[0]) * unused)
    fields += starts[:-1] + starts[-1:] * unused  # no block reaches an unused part
    grid = starts[-1], blocks.threads, blocks.shared_bytes
    rec.launch(blocks.variant, grid, rec.step + 8 * count, *fields)


def project(rec: Recording, matrix: Matrix, op: ops.Project) -> None:
    alike: dict[WeightInfo, list[Product]] = {}
    for index, it in enumerate(op.projections):
        x, weight = matrix.part(it.x), rec.weights.place(it.weight)
        if weight.perm or x.address % ALIGNMENT:
            source, x = x, rec.matrix(f"input {index}", rec.rows, x.width)
            rec.copy(table.ROWS, source, x, perm=weight.perm)
        factor, adds = (1.0, False) if it.factor is None else (it.factor, True)
        product = Product(x, matrix.part(it.out), weight, it.bias, factor, adds)
        alike.setdefault(weight.kind._replace(n=0), []).append(product)
    for products in alike.values():
        for first in range(0, len(products), PROJECTIONS_PER_LAUNCH):
            _multiply(rec, table.ROWS, products[first:][:PROJECTIONS_PER_LAUNCH])


def head(rec: Recording, matrix: Matrix, op: ops.Head, rows: int, logits: Matrix) -> None:
    """`rows` is the word at which the table lists those that give logits."""
    weight, x = rec.weights.place(op.weight), rec.matrix("input 0", rec.rows, op.x.width)
    rec.copy(table.LOGITS, matrix.part(op.x), x, rows=rows, perm=weight.perm)
    _multiply(rec, table.LOGITS, [Product(x, logits, weight, op.bias, op.factor)])
    if op.cap:
        rec.by_values("cap_logits", logits.width, *logits, op.cap)


def experts(rec: Recording, matrix: Matrix, op: ops.Experts) -> None:
    weights, routing, count = rec.weights, op.routing, len(op.down)
    top_k = routing.top_k
    pairs = rec.rows * top_k
    choices = rec.buffer("choices", 3 * pairs)
    vectors = *weights.vector(routing.choice_bias), *weights.vector(routing.expert_factors)
    rule = routing.normalize, routing.scoring == "softmax", routing.epsilon, routing.factor
    fields = *matrix.part(op.logits), *vectors, choices, top_k, *rule
    rec.by_units("route", rec.rows, *fields, shared_bytes=4 * count)
    gating = ACTIVATIONS[op.activation], bool(op.clamped), *(op.clamped or (0, 0))
    sorted_for = tasks = 0

    def through(
        kernel: str, x: Matrix, matrices: Sequence[ops.Weight], bias: Tensor | None
    ) -> Matrix:
        """The kernel makes the sorted inputs of these matrices from x."""
        nonlocal sorted_for, tasks
        weight, addresses = weights.place(matrices[0]), weights.experts(matrices)
        blocks = _blocks(rec, "routed", weight.kind, top_k, count)
        across = _launches.row_blocks(pairs, blocks.rows, count)
        if sorted_for != blocks.rows:
            sorted_for, tasks = blocks.rows, rec.buffer("tasks", 3 * across)
            sizes = top_k, count, blocks.rows, across
            rec.by_units(
                "sort_choices", 1, choices, tasks, *sizes, threads=256, shared_bytes=4 * count
            )
        inputs = rec.matrix("experts' inputs", pairs, weight.kind.k)
        out = rec.matrix("experts' outputs", pairs, weight.kind.n)
        units = pairs * -(-inputs.width // THREADS)
        rec.by_units(kernel, units, choices, addresses, *x, *inputs, top_k, *gating)
        linear = _fields(rec, Product(inputs, out, weight, bias), blocks, across)
        grid = across * -(-out.width // blocks.outputs), blocks.threads, blocks.shared_bytes
        rec.launch(blocks.variant, grid, tasks, addresses, *linear)
        return out

    both = through("spread", matrix.part(op.x), op.gate_up, op.gate_up_bias)
    results = through("gate_pairs", both, op.down, op.down_bias)
    rec.by_values(
        "combine", op.out.width, choices, 0, *results, *matrix.part(op.out), top_k, *gating
    )
