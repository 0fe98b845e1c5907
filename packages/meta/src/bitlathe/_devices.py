"""What torch knows about devices and about the modes of this thread."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")


def is_present(device_type: str) -> bool:
    """Whether torch sees such a device. This may ask its driver."""
    try:
        return bool(torch.get_device_module(device_type).device_count())
    except Exception:  # torch has no such device type, or its driver is out of order
        return False


def is_tracing() -> bool:
    """Whether this thread's operators are being recorded or faked."""
    keys = torch._C._TorchDispatchModeKey
    return torch._C._is_tracing() or any(
        torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY)
    )


def is_capturing(device_type: str) -> bool:
    """Whether the device's current stream is recording a graph."""
    module = getattr(torch, device_type, None)
    started = getattr(module, "is_initialized", lambda: False)
    capturing = getattr(module, "is_current_stream_capturing", lambda: False)
    return bool(started() and capturing())


def run_plainly(function: Callable[[], T]) -> T:
    """Calls a function outside the caller's torch modes, such as autocast."""
    if "torch._dynamo" in sys.modules:  # importing it takes a second
        function = torch.compiler.disable(function)
    with ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        if (tracer := torch._C._get_tracing_state()) is not None:
            set_tracer = torch._C._set_tracing_state  # type: ignore[attr-defined]
            stack.callback(set_tracer, tracer)
            set_tracer(None)
        stack.enter_context(torch._C._DisableFuncTorch())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        return function()
