"""Binds each kind of call to the native kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bitlathe_core.contract import DequantizeCall, EmbeddingCall, Kernel, LinearCall, Parts
from bitlathe_core.format import WeightInfo
from bitlathe_cpu._layout import PANELS, address_of, native_layout
from bitlathe_cpu._runtime import native, native_dtype, threads


def native_operator(isa: str, info: WeightInfo, dtype: torch.dtype) -> Any:
    return native().Operator(isa, threads(), native_layout(info), native_dtype(dtype))


def linear(isa: str, call: LinearCall) -> Kernel:
    info, rows, exact = call.weight, call.rows, call.exact
    operator = native_operator(isa, info, call.dtype)
    multiply = operator.linear
    n, weight_bytes = info.n, native_layout(info).bytes

    def run(x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        weight = address_of(parts[0], weight_bytes)
        out = x.new_empty((*x.shape[:-1], n))
        bias_address = 0 if bias is None else bias.data_ptr()
        multiply(exact, x.data_ptr(), rows, weight, bias_address, out.data_ptr())
        return out

    return Kernel(f"{isa} {operator.plan(exact, rows, 1)['kernel']}", run, PANELS)


def embedding(isa: str, call: EmbeddingCall) -> Kernel:
    def run(indices: Tensor, parts: Parts) -> Tensor:
        return _dequantize_rows(isa, call, parts, indices)

    return Kernel(f"{isa} embedding", run, PANELS)


def dequantize(isa: str, call: DequantizeCall) -> Kernel:
    def run(parts: Parts) -> Tensor:
        return _dequantize_rows(isa, call, parts, None)

    return Kernel(f"{isa} dequantize", run, PANELS)


def _dequantize_rows(
    isa: str, call: EmbeddingCall | DequantizeCall, parts: Parts, indices: Tensor | None
) -> Tensor:
    info = call.weight
    weight = address_of(parts[0], native_layout(info).bytes)
    count = info.n if indices is None else len(indices)
    rows = 0 if indices is None else address_of(indices, 8 * count)
    out = parts[0].new_empty((count, info.k), dtype=call.dtype)
    native_operator(isa, info, call.dtype).dequantize(weight, rows, count, out.data_ptr())
    return out
