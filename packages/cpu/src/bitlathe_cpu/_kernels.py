"""Binds each kind of call to the native kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitlathe_core.contract import (
    DequantizeCall,
    EmbeddingCall,
    Kernel,
    LinearCall,
    Parts,
    QuantizeCall,
)
from bitlathe_core.decoder import DecodeCall, Result, Step
from bitlathe_core.format import StoredWeight, WeightInfo
from bitlathe_cpu._bindings import native, native_dtype
from bitlathe_cpu._layout import PANELS, address_of, native_layout, stored_addresses
from bitlathe_cpu._runtime import threads
from bitlathe_cpu._words import Writer


def native_operator(isa: str, info: WeightInfo, dtype: torch.dtype) -> native.Operator:
    return native.Operator(isa, threads(), native_layout(info), native_dtype(dtype))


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
    return Kernel(f"{isa} embedding", _row_reader(isa, call), PANELS)


def dequantize(isa: str, call: DequantizeCall) -> Kernel:
    return Kernel(f"{isa} dequantize", partial(_row_reader(isa, call), None), PANELS)


def quantize(isa: str, call: QuantizeCall) -> Kernel:
    info = call.weight
    operator = native_operator(isa, info, torch.float32)

    def run(values: Tensor, importance: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        inputs = address_of(values, 4 * info.n * info.k), address_of(importance, 4 * info.k)
        codes = values.new_empty(info.n, info.row_bytes, dtype=torch.uint8)
        operator.quantize(*inputs, *stored_addresses(StoredWeight(codes, scales, offsets), info))
        return codes

    return Kernel(f"{isa} search", run)


def decode(isa: str, call: DecodeCall) -> Kernel[Any]:
    writer = Writer(call, address_of)
    decoder = native.Decoder(isa, threads(), writer.program)

    def run(x: Tensor | None, step: Step) -> Result:
        call.check(x, step)
        result = call.new_result(step)
        decoder.run(writer.step(x, step, result))
        return result

    return Kernel(f"{isa} decoder", run, PANELS)


def _row_reader(isa: str, call: EmbeddingCall | DequantizeCall) -> Callable[..., Tensor]:
    """Dequantizes the rows at some indices, or all of them for None."""
    info = call.weight
    operator, weight_bytes = native_operator(isa, info, call.dtype), native_layout(info).bytes

    def run(indices: Tensor | None, parts: Parts) -> Tensor:
        weight = address_of(parts[0], weight_bytes)
        count = info.n if indices is None else len(indices)
        rows = 0 if indices is None else address_of(indices, 8 * count)
        out = parts[0].new_empty((count, info.k), dtype=call.dtype)
        operator.dequantize(weight, rows, count, out.data_ptr())
        return out

    return run
