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
from bitlathe_cuda import dense, kernels, libraries, peaks
from bitlathe_cuda.compiler import Compiler
from bitlathe_cuda.runtime import MIN_CAPABILITY, Runtime, lacks_capability, problems


class CudaBackend(Backend):
    contract = 1
    name = "cuda"
    devices = ("cuda",)
    operations = ("linear", "embedding", "dequantize", "matmul", "scaled_matmul")
    priority = 80

    @cached_property
    def runtime(self) -> Runtime:
        for problem in problems():
            raise problem
        return Runtime(libraries.driver(), libraries.cublaslt(), Compiler(libraries.nvrtc()))

    def probe(self) -> None:
        _ = self.runtime

    def select(self, call: Call) -> Kernel | Refusal:
        index = call.device.index
        gpu = self.runtime.gpu(torch.cuda.current_device() if index is None else index)
        if gpu.capability < MIN_CAPABILITY:
            return Refusal(lacks_capability(gpu.capability, MIN_CAPABILITY))
        if isinstance(call, MatmulCall):
            return dense.matmul(gpu, call)
        if isinstance(call, ScaledMatmulCall):
            return dense.scaled_matmul(gpu, call)
        if not isinstance(call, LinearCall | EmbeddingCall | DequantizeCall):
            return Refusal(f"it does not offer {call.operation}")

        if call.weight.k > kernels.MAX_K or call.weight.n > kernels.MAX_COUNT:
            return Refusal(
                f"a weight of {call.weight.n} x {call.weight.k}; it takes up to "
                f"{kernels.MAX_COUNT} x {kernels.MAX_K}"
            )
        if isinstance(call, LinearCall):
            return kernels.linear(gpu, call)
        if isinstance(call, EmbeddingCall):
            return kernels.embedding(gpu, call)
        return kernels.dequantize(gpu, call)

    def details(self) -> Mapping[str, str]:
        gpus = map(self.runtime.gpu, range(torch.cuda.device_count()))
        return {
            f"cuda:{gpu.ordinal}": f"{gpu.name}, compute capability {gpu.capability / 10}, "
            + (f"kernels built for {gpu.target}" if gpu.target else "too old")
            for gpu in gpus
        }

    def libraries(self) -> Sequence[Library]:
        return [libraries.driver(), libraries.cublaslt(), libraries.nvrtc()]

    def limits(self) -> Mapping[str, float]:
        return peaks.measure(self.runtime.gpu(torch.cuda.current_device()), torch.device("cuda"))
