"""The `cuda` backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch

from bitlathe_core import Library
from bitlathe_core.contract import (
    Backend,
    Call,
    DequantizeCall,
    EmbeddingCall,
    Kernel,
    LinearCall,
    MatmulCall,
    Refusal,
    ScaledMatmulCall,
)
from bitlathe_core.decoder import DecodeCall
from bitlathe_cuda import _decoder, _dense, _kernels, _libraries, _peaks
from bitlathe_cuda._compiler import Compiler
from bitlathe_cuda._runtime import MIN_CAPABILITY, Runtime, lacks_capability, problems


class CudaBackend(Backend):
    contract = 1
    name = "cuda"
    devices = ("cuda",)
    operations = ("linear", "embedding", "dequantize", "matmul", "scaled_matmul", "decode")
    decode_operations = _decoder.OPERATIONS
    format_additions = ("table", "two-level")
    batch_invariant = ("decode",)
    priority = 80

    @cached_property
    def runtime(self) -> Runtime:
        if problem := next(problems(), None):
            raise problem
        return Runtime(_libraries.driver(), _libraries.cublaslt(), Compiler(_libraries.nvrtc()))

    def probe(self) -> None:
        _ = self.runtime

    def select(self, call: Call) -> Kernel | Refusal:
        index = call.device.index
        gpu = self.runtime.gpu(torch.cuda.current_device() if index is None else index)
        if gpu.capability < MIN_CAPABILITY:
            return Refusal(lacks_capability(gpu.capability, MIN_CAPABILITY))
        if isinstance(call, DecodeCall):
            return _decoder.decode(gpu, call)
        if isinstance(call, MatmulCall):
            return _dense.matmul(gpu, call)
        if isinstance(call, ScaledMatmulCall):
            return _dense.scaled_matmul(gpu, call)
        if not isinstance(call, LinearCall | EmbeddingCall | DequantizeCall):
            return Refusal(f"it does not offer {call.operation}")

        if call.weight.k > _kernels.MAX_K or call.weight.n > _kernels.MAX_COUNT:
            return Refusal(
                f"a weight of {call.weight.n} x {call.weight.k}; it takes up to "
                f"{_kernels.MAX_COUNT} x {_kernels.MAX_K}"
            )
        if isinstance(call, LinearCall):
            return _kernels.linear(gpu, call)
        if isinstance(call, EmbeddingCall):
            return _kernels.embedding(gpu, call)
        return _kernels.dequantize(gpu, call)

    def details(self) -> Mapping[str, str]:
        gpus = map(self.runtime.gpu, range(torch.cuda.device_count()))
        return {
            f"cuda:{gpu.ordinal}": f"{gpu.name}, compute capability {gpu.capability / 10}, "
            + (f"kernels built for {gpu.target}" if gpu.target else "too old")
            for gpu in gpus
        }

    def libraries(self) -> Sequence[Library]:
        return [_libraries.driver(), _libraries.cublaslt(), _libraries.nvrtc()]

    def limits(self) -> Mapping[str, float]:
        return _peaks.measure(self.runtime.gpu(torch.cuda.current_device()), torch.device("cuda"))
