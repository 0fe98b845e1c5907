"""The `mps` backend."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import torch

from bitlathe_core import import_native
from bitlathe_core.contract import (
    Backend,
    Call,
    DequantizeCall,
    EmbeddingCall,
    Kernel,
    LinearCall,
    Refusal,
)
from bitlathe_mps import _kernels, _runtime
from bitlathe_mps._bindings import native

_FEWEST_CORES = 7
"""Of any Apple GPU in a Mac."""


class MpsBackend(Backend):
    contract = 1
    name = "mps"
    devices = ("mps",)
    operations = ("linear", "embedding", "dequantize")
    priority = 50

    @cached_property
    def gpu(self) -> _runtime.Gpu:
        return _runtime.find_gpu()

    def probe(self) -> None:
        _ = self.gpu
        import_native("bitlathe_mps")

    def select(self, call: Call) -> Kernel | Refusal:
        if not isinstance(call, LinearCall | EmbeddingCall | DequantizeCall):
            return Refusal(f"it does not offer {call.operation}")
        if torch.bfloat16 in (call.dtype, call.weight.scale_dtype) and not self.gpu.has_bfloat16:
            return Refusal(
                f"bfloat16 on macOS {self.gpu.macos}; Metal has it from macOS 14, so use float16 "
                "or float32"
            )
        try:
            if isinstance(call, LinearCall):
                return _kernels.linear(call, self.gpu.cores or _FEWEST_CORES)
            if isinstance(call, EmbeddingCall):
                return _kernels.embedding(call)
            return _kernels.dequantize(call)
        except ValueError as beyond_limits:
            return Refusal(str(beyond_limits))

    def details(self) -> Mapping[str, str]:
        return {
            "GPU": self.gpu.name,
            "cores": str(self.gpu.cores or "unknown"),
            "macOS": self.gpu.macos,
            "planner": native.__file__,
        }
