"""The `ascend` backend."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from bitlathe_ascend import _cann, _kernels, _libraries, _mul, _overrides, _runtime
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
        return self._given_chip or _runtime.chip_name()

    @cached_property
    def has_simt(self) -> bool:
        return _SIMT_CHIPS.match(self.chip) is not None

    def probe(self) -> None:
        if self.has_simt:
            _libraries.kernel_library()
            _libraries.acl_library()

    def select(self, call: Call) -> Kernel | Refusal:
        if not self.has_simt:
            return self._select_without_simt(call)
        if isinstance(call, MulCall):
            return _mul.select(call)
        if not isinstance(call, LinearCall | EmbeddingCall | DequantizeCall):
            return Refusal(f"it does not offer {call.operation}")
        if call.weight.k > _kernels.MAX_K:
            return Refusal(f"K = {call.weight.k}; its kernels take at most {_kernels.MAX_K}")
        if isinstance(call, LinearCall):
            return _kernels.linear(call)
        if isinstance(call, EmbeddingCall):
            return _kernels.embedding(call)
        return _kernels.dequantize(call)

    def _select_without_simt(self, call: Call) -> Kernel | Refusal:
        if not isinstance(call, LinearCall):
            return Refusal(f"the {self.chip} has no SIMT; {call.operation} needs an Ascend 950")
        if not _MATMUL_CHIPS.match(self.chip):
            return Refusal(f"the {self.chip}; linear needs an Atlas A2 or A3, or an Ascend 950")
        return _cann.linear(call)

    def overrides(self) -> Sequence[Override]:
        return _overrides.mul() if self.has_simt else ()

    def details(self) -> Mapping[str, str]:
        return {
            "chip": self.chip,
            "SIMT": "yes" if self.has_simt else "no",
            "torch_npu": _runtime.torch_npu().__version__,
        }

    def libraries(self) -> Sequence[Library]:
        return [_libraries.acl_library(), _libraries.kernel_library()] if self.has_simt else ()
