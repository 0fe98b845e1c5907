"""The `cpu` backend."""

from __future__ import annotations

import os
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
    QuantizeCall,
    Refusal,
)
from bitlathe_core.decoder import OPERATIONS, DecodeCall
from bitlathe_cpu import _kernels, _peaks, _runtime
from bitlathe_cpu._bindings import native


class CpuBackend(Backend):
    contract = 1
    name = "cpu"
    devices = ("cpu",)
    operations = ("linear", "embedding", "dequantize", "quantize", "decode")
    decode_operations = OPERATIONS
    priority = 50
    format_additions = ("table", "two-level")
    batch_invariant = ("linear", "decode")

    def __init__(self, isa: str | None = None) -> None:
        """`isa` is a ceiling on the instruction set, and defaults to BITLATHE_CPU_ISA."""
        self._ceiling = isa

    @cached_property
    def isa(self) -> str:
        return _runtime.best_instruction_set(self._ceiling or os.environ.get("BITLATHE_CPU_ISA"))

    def probe(self) -> None:
        _runtime.threads()
        _ = self.isa

    def select(self, call: Call) -> Kernel | Refusal:
        if isinstance(call, LinearCall):
            return _kernels.linear(self.isa, call)
        if isinstance(call, EmbeddingCall):
            return _kernels.embedding(self.isa, call)
        if isinstance(call, DequantizeCall):
            return _kernels.dequantize(self.isa, call)
        if isinstance(call, QuantizeCall):
            return _kernels.quantize(self.isa, call)
        if isinstance(call, DecodeCall):
            return _kernels.decode(self.isa, call)
        return Refusal(f"it does not offer {call.operation}")

    def details(self) -> Mapping[str, str]:
        return {
            "instruction set": self.isa,
            "processor supports": ", ".join(_runtime.instruction_sets()),
            "threads": str(torch.get_num_threads()),
            "kernels": native.__file__,
        }

    def libraries(self) -> Sequence[Library]:
        return [_runtime.torch_library()]

    def limits(self) -> Mapping[str, float]:
        return {
            "bytes_per_second": _peaks.bytes_per_second(),
            "multiply_adds_per_second": _peaks.multiply_adds_per_second(self.isa),
        }
