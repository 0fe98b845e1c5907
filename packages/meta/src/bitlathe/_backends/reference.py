"""The `reference` backend: plain torch operators, which run any call on any device."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from bitlathe._backends.reference_decoder import decode
from bitlathe._backends.search import Affine, Search, in_groups
from bitlathe._base.torch_internals import DisableAutocast
from bitlathe_core.contract import (
    SCALE_BLOCKS,
    Backend,
    Call,
    DequantizeCall,
    EmbeddingCall,
    Kernel,
    LinearCall,
    MatmulCall,
    MulCall,
    Parts,
    QuantizeCall,
    Refusal,
    ScaledMatmulCall,
)
from bitlathe_core.decoder import OPERATIONS, DecodeCall
from bitlathe_core.format import StoredWeight, WeightInfo, dequantize, pack_codes

TILE = 1 << 20
"""The most weight values that are held as floats at once, unless a single row has more."""


class ReferenceBackend(Backend):
    contract = 1
    name = "reference"
    devices = ()  # the registry offers it every device
    operations = (
        "linear",
        "embedding",
        "dequantize",
        "quantize",
        "matmul",
        "scaled_matmul",
        "mul",
        "decode",
    )
    decode_operations = OPERATIONS
    priority = 0
    format_additions = ("table", "two-level")

    def select(self, call: Call) -> Kernel | Refusal:
        match call:
            case LinearCall():
                return Kernel("dequantize_and_matmul", partial(_linear, call), fallback=True)
            case EmbeddingCall():
                return Kernel("dequantize_rows", partial(_embedding, call), fallback=True)
            case DequantizeCall():
                return Kernel("dequantize", partial(_dequantize, call), fallback=True)
            case QuantizeCall():
                return Kernel("search", partial(quantize, call.weight))
            case MatmulCall():
                return Kernel("torch.matmul", partial(matmul, call.activation), composite=True)
            case ScaledMatmulCall():
                # On a CPU, torch's own scaled product widens its inputs in just this way.
                slow = call.device.type != "cpu"
                return Kernel("widen_and_matmul", partial(scaled_matmul, call), fallback=slow)
            case MulCall():
                return Kernel("torch.mul", torch.mul, composite=True)
            case DecodeCall():
                step: Kernel[Any] = Kernel("decoder", partial(decode, call), fallback=True)
                return step
        return Refusal(f"it does not offer {call.operation}")


def _linear(
    call: LinearCall, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None
) -> torch.Tensor:
    info = call.weight
    dtype = _exact_dtype(x.device) if call.exact else torch.float32
    wide = x.to(dtype)
    out = x.new_empty(*x.shape[:-1], info.n)
    with DisableAutocast():
        for rows in _tiles(info.n, info.k):
            sums = wide @ _rows(parts, info, rows).to(dtype).T
            out[..., rows] = sums if bias is None else sums + bias[rows]
    return out


def _embedding(call: EmbeddingCall, indices: torch.Tensor, parts: Parts) -> torch.Tensor:
    out = indices.new_empty(len(indices), call.weight.k, dtype=call.dtype)
    for rows in _tiles(len(indices), call.weight.k):
        out[rows] = _rows(parts, call.weight, indices[rows])
    return out


def _dequantize(call: DequantizeCall, parts: Parts) -> torch.Tensor:
    info = call.weight
    out = parts[0].new_empty(info.n, info.k, dtype=call.dtype)
    for rows in _tiles(info.n, info.k):
        out[rows] = _rows(parts, info, rows)
    return out


def quantize(
    info: WeightInfo,
    values: torch.Tensor,
    importance: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor,
) -> torch.Tensor:
    groups = in_groups(values, info.group_length)
    plain = Affine(scales[..., None], offsets[..., None], 2**info.bits - 1)
    grid = Search(importance, info.group_length, measured=False).improve(groups, plain)
    scales[:], offsets[:] = grid.scales[..., 0], grid.offsets[..., 0]
    codes = grid.nearest(groups).flatten(1)[:, : info.k]
    return pack_codes(codes.to(torch.int16).to(torch.uint8), info.bits)


def matmul(
    activation: str | None, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    with DisableAutocast():
        if bias is None:
            out = torch.matmul(a, b)
        else:
            out = torch.addmm(bias, a, b) if a.ndim == 2 else torch.baddbmm(bias, a, b)
    if activation is None:
        return out
    return out.relu() if activation == "relu" else torch.nn.functional.gelu(out)


def scaled_matmul(
    call: ScaledMatmulCall,
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None,
    alpha: float,
) -> torch.Tensor:
    block = SCALE_BLOCKS.get(call.scheme)

    def widen(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        values = _widen_fp4(rows) if call.scheme == "nvfp4" else rows.float()
        return values * scales.float().repeat_interleave(block, 1)[:, : call.k] if block else values

    scale_a = scale_a.view(call.scale_a_shape)
    scale_b = scale_b.view(call.scale_b_shape).expand(-1, call.n)
    left = widen(a, scale_a)
    out = a.new_empty(call.m, call.n, dtype=call.dtype)
    with DisableAutocast():
        for columns in _tiles(call.n, call.k):
            sums = left @ widen(b.T[columns], scale_b.T[columns]).T
            sums *= alpha if block else scale_a * alpha * scale_b[:, columns]
            out[:, columns] = sums if bias is None else sums + bias[columns]
    return out


def _widen_fp4(pairs: torch.Tensor) -> torch.Tensor:
    """torch has no conversion from E2M1, which is a sign bit and one of eight magnitudes."""
    magnitudes = torch.tensor(
        [0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=pairs.device
    )
    data = pairs.view(torch.uint8).int()
    codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(1)
    return torch.cat([magnitudes, -magnitudes])[codes]


def _tiles(rows: int, k: int) -> Iterator[slice]:
    step = max(1, TILE // max(1, k))
    return (slice(start, start + step) for start in range(0, rows, step))


def _rows(parts: Parts, info: WeightInfo, rows: slice | torch.Tensor) -> torch.Tensor:
    return dequantize(StoredWeight(*(part[rows] for part in parts)), info)


def _exact_dtype(device: torch.device) -> torch.dtype:
    """float32, or float64 where the program has let torch round the factors of float32 products."""
    try:
        if torch.get_float32_matmul_precision() == "highest":
            return torch.float32
    except RuntimeError:  # the precision was set for a single one of torch's libraries
        pass
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):  # the device has no float64
        return torch.float32
