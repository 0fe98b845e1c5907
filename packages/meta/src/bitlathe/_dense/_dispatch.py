"""Puts kernels behind torch operators, for the calls that torch has to see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from bitlathe._matrix import PLAIN_TYPES
from bitlathe._operators import is_watched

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


def needs_operator(*operands: object) -> bool:
    """Whether autograd, a tracer, a mode or a tensor subclass has to see a call."""
    return is_watched() or any(
        type(x) not in PLAIN_TYPES or (x.requires_grad and torch.is_grad_enabled())
        for x in operands
        if isinstance(x, torch.Tensor)
    )
