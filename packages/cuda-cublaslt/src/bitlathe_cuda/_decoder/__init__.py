"""`decode`: a model's whole step, as one graph of the kernels in _device/."""

from __future__ import annotations

from typing import Any

from bitlathe_core import decoder as ops
from bitlathe_core.contract import Kernel, Refusal
from bitlathe_cuda._decoder import limits
from bitlathe_cuda._decoder.operations import LOWERINGS
from bitlathe_cuda._decoder.steps import Decoder
from bitlathe_cuda._layout import FRAGMENTS
from bitlathe_cuda._runtime import Gpu

OPERATIONS = (*(kind.__name__ for kind in LOWERINGS), "Head")


def decode(gpu: Gpu, call: ops.DecodeCall) -> Kernel[Any] | Refusal:
    if reason := next(limits.exceeded(call.program), None):
        return Refusal(reason)
    return Kernel("decoder", Decoder(gpu, call).run, FRAGMENTS)
