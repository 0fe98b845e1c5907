"""Binds each kind of call to a shader, which is compiled when it first runs."""

from __future__ import annotations

from torch import Tensor

from bitlathe_core.contract import DequantizeCall, EmbeddingCall, Kernel, LinearCall, Parts
from bitlathe_core.format import WeightInfo
from bitlathe_mps._bindings import native, native_dtype
from bitlathe_mps._compiler import compiled


class _Launch:
    """A native plan as Python objects, so that a call converts nothing."""

    def __init__(self, plan: native.Launch, kernel: str) -> None:
        self._source = plan.shader, plan.prelude, kernel
        self._sizes = (*plan.sizes, 0), (*plan.sizes, 1)
        self._threads, self._group_size = plan.threads, plan.group_size

    def __call__(self, *tensors: Tensor, has_bias: bool = False) -> None:
        compiled(*self._source)(
            *tensors, self._sizes[has_bias], threads=self._threads, group_size=self._group_size
        )


def linear(call: LinearCall, cores: int) -> Kernel:
    weight, dtype, n = _native_weight(call.weight), native_dtype(call.dtype), call.weight.n
    plan = native.plan_linear(weight, dtype, call.rows, call.exact, cores)
    launch = _Launch(plan, "multiply")

    def run(x: Tensor, parts: Parts, bias: Tensor | None) -> Tensor:
        out = x.new_empty((*x.shape[:-1], n))
        # Metal wants every buffer bound, even one that is not read.
        launch(x, *_aligned(parts), x if bias is None else bias, out, has_bias=bias is not None)
        return out

    return Kernel(f"metal {plan.name}", run)


def embedding(call: EmbeddingCall) -> Kernel:
    weight, dtype = _native_weight(call.weight), native_dtype(call.dtype)

    def run(indices: Tensor, parts: Parts) -> Tensor:
        launch = _Launch(native.plan_dequantize(weight, dtype, len(indices)), "embedding")
        out = indices.new_empty((len(indices), call.weight.k), dtype=call.dtype)
        launch(indices, *_aligned(parts), out)
        return out

    return Kernel("metal embedding", run)


def dequantize(call: DequantizeCall) -> Kernel:
    info = call.weight
    plan = native.plan_dequantize(_native_weight(info), native_dtype(call.dtype), info.n)
    launch = _Launch(plan, "dequantize")

    def run(parts: Parts) -> Tensor:
        out = parts[0].new_empty((info.n, info.k), dtype=call.dtype)
        launch(*_aligned(parts), out)
        return out

    return Kernel("metal dequantize", run)


def _native_weight(info: WeightInfo) -> native.Weight:
    dtype = native_dtype(info.scale_dtype)
    return native.Weight(info.n, info.k, info.bits, info.group_length, dtype)


def _aligned(parts: Parts) -> Parts:
    """The shaders read codes two bytes at a time. A view at an odd byte is copied, on the GPU."""
    return (parts[0].clone(), *parts[1:]) if parts[0].storage_offset() % 2 else parts
