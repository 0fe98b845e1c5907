"""`x @ w.T + bias` for few rows of x, on the stored layout, in float32 throughout.

A block computes OUTPUTS outputs for `variant.rows` rows. Its threads take turns at the spans along
K, so a warp reads consecutive bytes of each weight row. A span lies within one group, and adds
`scale * sum(code * x) + offset * sum(x)`.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from bitlathe_cutedsl._device.codes import read_span, to_floats
from bitlathe_cutedsl._device.memory import load, load_floats, store
from bitlathe_cutedsl._variant import MAX_WARPS, OUTPUTS, WARP, Variant


def specialize(variant: Variant) -> tuple[object, ...]:
    """The arguments of `cute.compile`: the launcher, and a sample of each of its parameters."""
    addresses, sizes = [Int64(0)] * 6, [Int32(0)] * 6
    return launch, variant, *addresses, *sizes, cute.runtime.make_fake_stream()


@cute.jit
def launch(
    variant: Constexpr,
    x: Int64,
    codes: Int64,
    scales: Int64,
    offsets: Int64,
    bias: Int64,
    out: Int64,
    rows: Int32,
    n: Int32,
    k: Int32,
    group_length: Int32,
    blocks: Int32,
    threads: Int32,
    stream: CUstream,
) -> None:
    """`bias` may be null. So may `offsets`, if the codes are signed."""
    tiles = (rows - 1) // variant.rows + 1
    groups = (k - 1) // group_length + 1
    sizes = rows, n, k, tiles, groups, group_length // variant.span
    linear(variant, x, codes, scales, offsets, bias, out, *sizes).launch(
        grid=[blocks, 1, 1],
        block=[threads, 1, 1],
        max_number_threads=[MAX_WARPS * WARP, 1, 1],
        min_blocks_per_mp=1,  # or ptxas spills some variants to fit one more block
        stream=stream,
    )


@cute.kernel
def linear(
    variant: Constexpr,
    x: Int64,
    codes: Int64,
    scales: Int64,
    offsets: Int64,
    bias: Int64,
    out: Int64,
    rows: Int32,
    n: Int32,
    k: Int32,
    tiles: Int32,
    groups: Int32,
    spans_per_group: Int32,
) -> None:
    thread, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
    # Neighbouring blocks take the same outputs, so all but one find the weight in the L2 cache.
    block = cute.arch.block_idx()[0]
    first_output = _quotient(block, tiles) * OUTPUTS
    first_row = (block - _quotient(block, tiles) * tiles) * variant.rows
    # A tile that passes an edge repeats the last row or output, and does not store it.
    my_outputs = _clamped(first_output, OUTPUTS, n)
    my_rows = _clamped(first_row, variant.rows, rows)
    spans, row_bytes = _quotient(k, variant.span), Int64((k * variant.bits + 7) >> 3)

    sums = cute.make_rmem_tensor((OUTPUTS, variant.rows), Float32)
    sums.fill(0.0)
    for span in cutlass.range(thread, spans, threads, unroll=1):
        group = Int64(_quotient(span, spans_per_group))
        xs = [load_floats(x, variant.dtype, row * spans + span, variant.span) for row in my_rows]
        x_sums = [_total(values) for values in xs]
        for i in cutlass.range_constexpr(OUTPUTS):
            values = to_floats(variant, read_span(variant, codes + my_outputs[i] * row_bytes, span))
            place = my_outputs[i] * groups + group
            scale = Float32(load(scales, variant.scale_dtype, place)[0])
            for j in cutlass.range_constexpr(variant.rows):
                sums[i, j] += scale * _total(values * xs[j])
            if const_expr(not variant.signed):
                offset = Float32(load(offsets, variant.scale_dtype, place)[0])
                for j in cutlass.range_constexpr(variant.rows):
                    sums[i, j] += offset * x_sums[j]

    total = _sum_over_block(sums)
    output, row = first_output + thread % OUTPUTS, first_row + thread // OUTPUTS
    if (thread < cute.size(sums)) & (output < n) & (row < rows):
        if bias != 0:
            total += Float32(load(bias, variant.dtype, Int64(output))[0])
        store(out, variant.dtype, Int64(row) * n + output, total)


@cute.jit
def _sum_over_block(values: cute.Tensor) -> Float32:
    """Gives thread i the sum of every thread's `values[i]`, in an order that never varies."""
    size = cute.size(values)
    thread, warps = cute.arch.thread_idx()[0], cute.arch.block_dim()[0] // WARP
    shared = cute.make_tensor(
        cute.arch.alloc_smem(Float32, size * MAX_WARPS), cute.make_layout((size, MAX_WARPS))
    )
    for i in cutlass.range_constexpr(size):
        values[i] = _sum_over_warp(values[i])
    if thread % WARP == 0:
        shared[None, thread // WARP].store(values.load().reshape(size))
    cute.arch.sync_threads()
    total = Float32(0)
    if thread < size:
        for warp in cutlass.range(warps, unroll=1):
            total += shared[thread, warp]
    return total


def _sum_over_warp(value: Float32) -> Float32:
    for distance in (16, 8, 4, 2, 1):
        value += cute.arch.shuffle_sync_bfly(value, distance)
    return value


def _total(values: cute.TensorSSA) -> Float32:
    # Adding -0.0 changes nothing, so the compiler drops it. It has to keep an added 0.0.
    return Float32(values.reduce(cute.ReductionOp.ADD, -0.0, 0))


def _clamped(first: Int32, count: int, limit: Int32) -> list[Int64]:
    return [Int64(cutlass.min(first + i, limit - 1)) for i in range(count)]


def _quotient(a: Int32, b: Int32) -> Int32:
    """Of numbers that are not negative, which is cheaper than Python's rounding down."""
    return Int32(cutlass.Uint32(a) // cutlass.Uint32(b))
