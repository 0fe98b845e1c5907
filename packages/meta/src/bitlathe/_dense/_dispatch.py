"""Puts kernels behind torch operators, for the calls that torch has to see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

_library = torch.library.Library("bitlathe", "FRAGMENT")


def define(
    schema: str,
    run: Callable[..., torch.Tensor],
    fake: Callable[..., torch.Tensor],
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., torch.Tensor]:
    """Defines an operator of `torch.ops.bitlathe`. Unlike `custom_op`, this never loads dynamo."""
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    torch.library.register_autograd(f"bitlathe::{name}", backward, setup_context=save, lib=_library)
    operator: Callable[..., torch.Tensor] = getattr(torch.ops.bitlathe, name).default
    return operator


def is_watched(*operands: object) -> bool:
    """Whether autograd, a tracer, a mode or a tensor subclass has to see a call."""
    for operand in operands:
        if isinstance(operand, torch.Tensor) and (
            type(operand) not in (torch.Tensor, torch.nn.Parameter)
            or (operand.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work: only torch's kernels serve."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
