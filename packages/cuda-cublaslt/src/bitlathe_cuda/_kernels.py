"""Binds the calls on a quantized weight to kernels. Each is compiled when it first runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe_core.contract import DequantizeCall, EmbeddingCall, Kernel, LinearCall, Parts, Refusal
from bitlathe_core.tensors import address, aligned, check_memory
from bitlathe_cuda import _launches
from bitlathe_cuda._compiler import Variant
from bitlathe_cuda._cublaslt import ALIGNMENT, Product
from bitlathe_cuda._layout import CHUNK, FRAGMENTS, PANEL, Extent, Format
from bitlathe_cuda._runtime import Gpu
from bitlathe_cuda._signatures import ARGUMENTS, EXPERTS_PER_LAUNCH, TYPES

MAX_K = 1 << 24
"""It keeps the offsets within a row well inside 32 bits."""
MAX_COUNT = (1 << 31) - 1
"""Of rows, outputs or blocks."""

FUSED_ROWS = 128
"""Dequantizing moves eight times a 4-bit weight's bytes. The fused kernel reads the weight once for
each 32 rows, so it should still be ahead here."""
SLAB_BYTES = 64 << 20
"""The most of a weight that is held dequantized at once, unless one panel is more."""


def linear(gpu: Gpu, call: LinearCall) -> Kernel | Refusal:
    if call.rows > MAX_COUNT:
        return Refusal(f"{call.rows} rows; it takes up to {MAX_COUNT}")
    kernel = (_by_slabs(gpu, call) if call.rows > FUSED_ROWS else None) or _fused(gpu, call)
    if isinstance(kernel, Refusal):
        return kernel
    return replace(kernel, run_experts=partial(_run_experts, gpu, call))


def _fused(gpu: Gpu, call: LinearCall) -> Kernel | Refusal:
    launch = _launches.fused(call, gpu.multiprocessors, gpu.shared_bytes)
    if launch.blocks > MAX_COUNT:
        return Refusal(f"so many outputs need {launch.blocks} blocks; a grid holds {MAX_COUNT}")
    n, k, device, extent = call.weight.n, call.weight.k, call.device, Extent(call.weight)
    padding = -k % (ALIGNMENT // call.dtype.itemsize)
    variant, grid, sizes = launch.variant, launch.grid, _sizes(call, launch, padding)
    pack = ARGUMENTS["linear"].pack

    def run(x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        data = extent.checked(parts, device)
        out = x.new_empty((*x.shape[:-1], n))
        x = _padded(x, padding) if padding else aligned(x, ALIGNMENT)
        weight = extent.argument(data.data_ptr())
        arguments = pack(x.data_ptr(), address(bias), out.data_ptr(), *weight, *sizes)
        gpu.function(variant).launch(gpu.stream(), *grid, arguments)
        return out

    exact = " exact" if variant.pieces > 1 else ""
    return Kernel(f"fused {8 * variant.row_tiles}-row{exact}", run, FRAGMENTS)


def _sizes(call: LinearCall, launch: _launches.Fused, padding: int) -> tuple[float, ...]:
    """The end of the kernels' struct LinearArguments."""
    pitches = call.weight.k + padding, call.weight.n
    return call.rows, *pitches, launch.warp_bytes, launch.row_blocks, TYPES[call.dtype], False, 1.0


def _padded(x: Tensor, padding: int) -> Tensor:
    # Flattened first: with more dimensions, `pad` may answer in channels-last order.
    return pad(x.view(-1, x.shape[-1]), (0, padding))


def _run_experts(
    gpu: Gpu, call: LinearCall, x: Tensor, ends: Tensor, experts: Sequence[Parts]
) -> Tensor:
    info, extent = call.weight, Extent(call.weight)
    launch = _launches.fused(call, gpu.multiprocessors, gpu.shared_bytes, len(experts))
    function = gpu.function(launch.variant._replace(kernel="experts"))
    check_memory("cuda", ends, 4 * len(experts), call.device)
    padding = -info.k % (ALIGNMENT // call.dtype.itemsize)
    x = _padded(x, padding) if padding else aligned(x, ALIGNMENT)
    out = x.new_zeros((call.rows, info.n))
    weight, sizes = extent.argument(0), _sizes(call, launch, padding)
    for first in range(0, len(experts), EXPERTS_PER_LAUNCH):
        data = [extent.checked(it, call.device) for it in experts[first:][:EXPERTS_PER_LAUNCH]]
        table = [*map(address, data), *[0] * (EXPERTS_PER_LAUNCH - len(data))]
        operands = ends.data_ptr(), x.data_ptr(), 0, out.data_ptr()
        arguments = ARGUMENTS["experts"].pack(*table, *operands, *weight, *sizes, first, len(data))
        function.launch(gpu.stream(), *launch.grid, arguments)
    return out


def _by_slabs(gpu: Gpu, call: LinearCall) -> Kernel | None:
    """None if cuBLASLt has no algorithm for it."""
    info, dtype, extent = call.weight, call.dtype, Extent(call.weight)
    step = _launches.slab_rows(info, dtype, SLAB_BYTES)
    tf32 = dtype == torch.float32 and not call.exact
    whole = Product(call.rows, step, info.k, dtype, dtype, dtype, out_pitch=info.n, tf32=tf32)
    wanted = {
        (count, has_bias): gpu.plan(whole._replace(n=count, bias_dtype=dtype if has_bias else None))
        for count in (step, info.n % step or step)
        for has_bias in (False, True)
    }
    plans = {key: plan for key, plan in wanted.items() if plan}
    if len(plans) < len(wanted):
        return None
    variant = _launches.dequantize(info, dtype)

    def run(x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        data, x = extent.checked(parts, call.device), aligned(x, ALIGNMENT)
        out, slab = x.new_empty((*x.shape[:-1], info.n)), x.new_empty((step, info.k))
        for start in range(0, info.n, step):
            stop = min(start + step, info.n)
            _dequantize_rows(gpu, variant, extent, data, start, stop, slab)
            part = None if bias is None else bias[start:stop]
            plans[stop - start, bias is not None].run(x, slab, out[..., start:stop], part)
        return out

    return Kernel(f"dequantize into cuBLASLt{' tf32' if tf32 else ''}", run, FRAGMENTS)


def dequantize(gpu: Gpu, call: DequantizeCall) -> Kernel:
    info, extent = call.weight, Extent(call.weight)
    variant = _launches.dequantize(info, call.dtype)

    def run(parts: Parts) -> Tensor:
        data = extent.checked(parts, call.device)
        out = data.new_empty((info.n, info.k), dtype=call.dtype)
        _dequantize_rows(gpu, variant, extent, data, 0, info.n, out)
        return out

    return Kernel("dequantize", run, FRAGMENTS)


def _dequantize_rows(
    gpu: Gpu, variant: Variant, extent: Extent, data: Tensor, start: int, stop: int, out: Tensor
) -> None:
    blocks = -(-(stop - start) // PANEL) * extent.chunks
    weight = extent.argument(data.data_ptr(), start, stop)
    arguments = ARGUMENTS["dequantize"].pack(out.data_ptr(), *weight)
    shared_bytes = PANEL * CHUNK * out.element_size()
    gpu.function(variant).launch(gpu.stream(), blocks, 128, shared_bytes, arguments)


def embedding(gpu: Gpu, call: EmbeddingCall) -> Kernel:
    info, extent = call.weight, Extent(call.weight)
    types = *Format.of(info), TYPES[call.dtype]

    def run(indices: Tensor, parts: Parts) -> Tensor:
        data, count = extent.checked(parts, call.device), len(indices)
        out = data.new_empty((count, info.k), dtype=call.dtype)
        weight = extent.argument(data.data_ptr())
        arguments = ARGUMENTS["embedding"].pack(
            indices.data_ptr(), out.data_ptr(), *weight, count, *types
        )
        blocks = min(-(-out.numel() // 256), 32 * gpu.multiprocessors)
        gpu.function(Variant("embedding")).launch(gpu.stream(), blocks, 256, 0, arguments)
        return out

    return Kernel("embedding", run, FRAGMENTS)
