"""The `ascend` backend."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from bitlathe_ascend import cann, kernels, mul, runtime
from bitlathe_core import Library
from bitlathe_core.contract import (
    Backend,
    Call,
    DequantizeCall,
    EmbeddingCall,
    Kernel,
    LinearCall,
    MulCall,
    Refusal,
)
from bitlathe_core.overrides import Override

_SIMT_CHIPS = re.compile(r"Ascend950")
# Atlas A2 and A3. A bare "Ascend910B" is of the generation before them.
_MATMUL_CHIPS = re.compile(r"Ascend910(B\d|_93)")


class AscendBackend(Backend):
    contract = 1
    name = "ascend"
    devices = ("npu",)
    operations = ("linear", "embedding", "dequantize", "mul")
    priority = 60

    def __init__(self, chip: str | None = None) -> None:
        """`chip` names the chip whose kernels to use, and defaults to the one that is there."""
        self._given_chip = chip

    @cached_property
    def chip(self) -> str:
        return self._given_chip or runtime.chip_name()

    @cached_property
    def has_simt(self) -> bool:
        return _SIMT_CHIPS.match(self.chip) is not None

    def probe(self) -> None:
        if self.has_simt:
            runtime.kernel_library()
            runtime.acl_library()

    def select(self, call: Call) -> Kernel | Refusal:
        if not self.has_simt:
            return self._select_without_simt(call)
        if isinstance(call, MulCall):
            return mul.select(call)
        if not isinstance(call, LinearCall | EmbeddingCall | DequantizeCall):
            return Refusal(f"it does not offer {call.operation}")
        if call.weight.k > kernels.MAX_K:
            return Refusal(f"K = {call.weight.k}; its kernels take at most {kernels.MAX_K}")
        if isinstance(call, LinearCall):
            return kernels.linear(call)
        if isinstance(call, EmbeddingCall):
            return kernels.embedding(call)
        return kernels.dequantize(call)

    def _select_without_simt(self, call: Call) -> Kernel | Refusal:
        if not isinstance(call, LinearCall):
            return Refusal(f"the {self.chip} has no SIMT; {call.operation} needs an Ascend 950")
        if not _MATMUL_CHIPS.match(self.chip):
            return Refusal(f"the {self.chip}; linear needs an Atlas A2 or A3, or an Ascend 950")
        return cann.linear(call)

    def overrides(self) -> Sequence[Override]:
        return mul.overrides() if self.has_simt else ()

    def details(self) -> Mapping[str, str]:
        return {
            "chip": self.chip,
            "SIMT": "yes" if self.has_simt else "no",
            "torch_npu": runtime.torch_npu().__version__,
        }

    def libraries(self) -> Sequence[Library]:
        return [runtime.acl_library(), runtime.kernel_library()] if self.has_simt else ()
