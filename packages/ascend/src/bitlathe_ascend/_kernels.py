"""Binds the calls on a weight to the SIMT kernels, which read the stored format as it is."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from bitlathe_ascend import _runtime
from bitlathe_ascend._bindings import native, native_dtype
from bitlathe_ascend._runtime import launch
from bitlathe_core.contract import DequantizeCall, EmbeddingCall, Kernel, LinearCall, Parts
from bitlathe_core.format import WeightInfo
from bitlathe_core.tensors import address, check_memory

MAX_K = 2**31 - 1
FEW_ROWS = 8
"""The fused kernel decodes the weight once for every four rows. More go to the cube units."""
TILE_BYTES = 32 << 20
"""How much of a weight is written out at a time for the matmul."""


def linear(call: LinearCall) -> Kernel:
    info, rows, dtype = call.weight, call.rows, native_dtype(call.dtype)
    multiply = native.Device.linear
    needs_float32 = call.exact and call.dtype == torch.float32

    def fused(x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        x, bias = _plain(x), None if bias is None else _plain(bias)
        out = x.new_empty((*x.shape[:-1], info.n))
        addresses = x.data_ptr(), address(bias), out.data_ptr()
        launch(multiply, x.get_device(), *_weight(info, parts, x.device), dtype, rows, *addresses)
        return out

    def tiled(x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        if needs_float32 and _runtime.matmul_rounds_float32():
            return fused(x, parts, bias)
        out = x.new_empty((*x.shape[:-1], info.n))
        _multiply_tiles(x.view(rows, info.k), info, parts, bias, out.view(rows, info.n))
        return out

    return Kernel("simt fused", fused) if rows <= FEW_ROWS else Kernel("simt tiles + matmul", tiled)


def embedding(call: EmbeddingCall) -> Kernel:
    def run(indices: Tensor, parts: Parts) -> Tensor:
        indices = _plain(indices)
        out = indices.new_empty((len(indices), call.weight.k), dtype=call.dtype)
        return _write_rows(call.weight, parts, out, indices=indices.data_ptr())

    return Kernel("simt embedding", run)


def dequantize(call: DequantizeCall) -> Kernel:
    def run(parts: Parts) -> Tensor:
        out = parts[0].new_empty((call.weight.n, call.weight.k), dtype=call.dtype)
        return _write_rows(call.weight, parts, out)

    return Kernel("simt dequantize", run)


def _multiply_tiles(
    x: Tensor, info: WeightInfo, parts: Parts, bias: Tensor | None, out: Tensor
) -> None:
    step = max(1, TILE_BYTES // (info.k * x.itemsize))
    step = step // 16 * 16 or step  # The cube units work in blocks of 16.
    buffer = x.new_empty((min(step, info.n), info.k))
    for first in range(0, info.n, step):
        columns = slice(first, first + step)
        tile = _write_rows(info, parts, buffer[: info.n - first], first=first)
        # Autocast leaves a call with `out=` alone.
        if bias is None:
            torch.mm(x, tile.T, out=out[:, columns])
        else:
            torch.addmm(bias[columns], x, tile.T, out=out[:, columns])


def _write_rows(
    info: WeightInfo, parts: Parts, out: Tensor, *, indices: int = 0, first: int = 0
) -> Tensor:
    rows = native_dtype(out.dtype), indices, first, len(out), out.data_ptr()
    launch(native.Device.dequantize, out.get_device(), *_weight(info, parts, out.device), *rows)
    return out


def _plain(tensor: Tensor) -> Tensor:
    if _runtime.has_plain_format(tensor):
        return tensor
    cast: Tensor = _runtime.torch_npu().npu_format_cast(tensor, _runtime.ND)
    return cast


def _weight(info: WeightInfo, parts: Parts, device: torch.device) -> list[object]:
    """A weight's shape and addresses, once it is sure that a kernel can read that much there."""
    shape, sizes = _native_shape(info)
    for part, nbytes in zip(parts, sizes, strict=True):
        check_memory("ascend", part, nbytes, device)
    return [shape, *map(address, parts)]


@lru_cache(maxsize=1024)
def _native_shape(info: WeightInfo) -> tuple[native.WeightShape, tuple[int, int, int]]:
    """The shape as the kernels take it, and the bytes in each part."""
    sizes = info.n, info.k, info.row_bytes, info.groups, info.group_length
    return native.WeightShape(*sizes, info.bits, native_dtype(info.scale_dtype)), info.stored_bytes
