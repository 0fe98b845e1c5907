"""Gives a model's modules the classes whose `forward` tries the decoder first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe._base.devices import is_capturing
from bitlathe._base.modes import PLAIN_TYPES, is_intercepted
from bitlathe._base.torch_internals import has_function_mode, is_any_autocast_enabled
from bitlathe._decoder.plans import BACKBONES, PIECES
from bitlathe._families import blocks
from bitlathe._families.guard import Declined
from bitlathe._families.registry import step_of
from bitlathe.nn._layers import float_class


class Fused(nn.Module):
    """A base class for the modules that may run as one program."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        _forget(self)
        return super()._apply(fn, recurse)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickle_fused, (float_class(type(self)),), self.__getstate__()


def attach(model: nn.Module) -> None:
    for module in unfused(model):
        module.__class__ = _fused_class(type(module))


def unfused(model: nn.Module) -> Iterator[nn.Module]:
    """Each backbone of a known family, and the known pieces of any other."""
    for child in model.children():
        if isinstance(child, Fused):
            continue
        if step_of(type(child)) or blocks.recognise(type(child)):
            yield child
        else:
            yield from unfused(child)


def detach(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Fused) and "_float_class" in vars(type(module)):
            _forget(module)
            module.__class__ = float_class(type(module))  # type: ignore[assignment]


def _forget(module: nn.Module) -> None:
    BACKBONES.forget(module)
    PIECES.forget(module)


def is_fused_model(module: nn.Module) -> bool:
    return step_of(kind := float_class(type(module))) is not None and kind is not type(module)


def is_plain_inference() -> bool:
    """Whether nothing in this thread needs to see torch's operators."""
    return not (
        is_intercepted()
        or torch.is_grad_enabled()
        or is_any_autocast_enabled()
        or has_function_mode()
        or is_capturing("cuda")  # a step copies from the host, and launches a graph of its own
    )


def _run_model(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from bitlathe._decoder.forward import forward

    return forward(model, args, kwargs)


def _run_piece(piece: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if kwargs or len(args) != 1 or type(x := args[0]) not in PLAIN_TYPES:
        raise Declined("the call has other arguments")
    plan = PIECES.get(piece)
    if x.is_nested or x.is_neg() or x.layout is not torch.strided or x.ndim < 2 or not x.numel():
        raise Declined("the input is not a plain matrix")
    if not x.is_contiguous():  # its caller may count on a result with the same strides
        raise Declined("the input is not contiguous")
    if (x.shape[-1], x.dtype, x.device) != (plan.width, plan.dtype, plan.device):
        raise Declined("the input is not of the module's kind")
    return plan.apply(x)


def _fused_class(kind: Any) -> Any:
    return _make_class(kind)  # mypy doubts that a class is a key for functools.cache


@functools.cache
def _make_class(kind: Any) -> Any:
    """transformers looks a class up by its name and module, so the subclass keeps both."""
    run = _run_model if step_of(kind) else _run_piece

    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_plain_inference() and type(self) is fused:
            with suppress(Declined):
                return run(self, args, kwargs)
        return kind.forward(self, *args, **kwargs)

    body = {"_float_class": kind, "__module__": kind.__module__, "forward": forward}
    fused = type(kind.__name__, (Fused, kind), body)
    return fused


def _unpickle_fused(kind: type[nn.Module]) -> nn.Module:
    """Pickles name this function, so it keeps its name and its module."""
    is_known = step_of(kind) or blocks.recognise(kind)
    module: nn.Module = object.__new__(_fused_class(kind) if is_known else kind)
    return module
