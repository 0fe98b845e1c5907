"""The torch modes of this thread: whether a call is being compiled, traced or differentiated."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

P = ParamSpec("P")
T = TypeVar("T")

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_functorch_active = torch._C._are_functorch_transforms_active


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return _is_functorch_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether something records or rewrites torch's operators, and would miss a direct call."""
    return bool(
        _is_compiling()
        or _dispatch_modes()
        or _is_jit_tracing()
        or _is_functorch_active()
        or forward_ad._current_level >= 0
    )


def needs_operator(*operands: object) -> bool:
    """Whether autograd, a tracer, a mode or a tensor subclass has to see a call."""
    return is_watched() or any(
        type(x) not in PLAIN_TYPES or (x.requires_grad and torch.is_grad_enabled())
        for x in operands
        if isinstance(x, torch.Tensor)
    )


def is_tracing() -> bool:
    """Whether this thread's operators are being recorded or faked."""
    keys = torch._C._TorchDispatchModeKey
    return torch._C._is_tracing() or any(
        torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY)
    )


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """The function, with torch.compile kept out of it and of all that it calls."""
    if "torch._dynamo" not in sys.modules:  # importing it takes a second
        return function
    disabled: Callable[P, T] = torch.compiler.disable(function)
    return disabled


def run_plainly(function: Callable[[], T]) -> T:
    """Calls a function outside the caller's torch modes, such as autocast."""
    function = uncompiled(function)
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
