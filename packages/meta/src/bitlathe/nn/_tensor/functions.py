"""What a quantized tensor does with a torch function, before autograd and the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bitlathe._operators.linear import linear
from bitlathe.nn._tensor import writes
from bitlathe.nn._tensor.base import QuantizedTensorBase
from bitlathe.nn._tensor.read_only import guard, read_only

_PRODUCTS = (functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_EXPORTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
# Under inference_mode, torch does not record that the results of these are views.
_RESHAPES = {"expand_as", "flatten", "ravel", "reshape", "reshape_as", "unflatten", "view_as"}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SET_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def traced(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Leaves torch's own operator in the graph, so that an exported one names no layout."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise RuntimeError(
            "torch.jit.trace cannot record a quantized weight, and would save it as zeros; "
            "use torch.export, or call bitlathe.dequantize(model) first"
        )
    if func in _PRODUCTS and args and args[0].ndim > 2:
        # torch would expand the weight for each batch of an input that it cannot flatten.
        args = (args[0].contiguous(), *args[1:])
    return func(*args, **kwargs)


def eager(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    if func is functional.linear:
        output = _linear(*args, **kwargs)
        if output is not None:
            return output
    elif func == _SET_DATA:
        return writes.set_data(*args)
    elif func in _EXPORTS:
        values = read_only(args[0].dequantize())
        return guard(func, (values, *args[1:]), kwargs)
    elif func in _SET_REQUIRES_GRAD:
        result = func(*args, **kwargs)
        args[0]._trains = args[0].requires_grad
        return result
    elif writes.rescale(func, args, kwargs):
        return args[0]
    for target in writes.targets(func, args, kwargs):
        if isinstance(target, QuantizedTensorBase):
            if target.is_meta:  # there are no values to change
                return target
            writes.make_float(target)
    result = traced(func, args, kwargs)
    if type(result) is Tensor and _is_reshape(func, args) and not result.is_meta:
        return read_only(result)
    if isinstance(result, tuple | list) and any(_is_stray_view(item) for item in result):
        return type(result)(map(read_only, result))
    return read_only(result) if _is_stray_view(result) else result


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if (
        not isinstance(weight, QuantizedTensorBase)
        or weight._transposed
        or input.dtype == torch.float64
    ):
        return None
    if isinstance(input, QuantizedTensorBase) or (weight.requires_grad and torch.is_grad_enabled()):
        return None
    return linear(input, weight.quantized, bias, exact=weight._exact)


def _is_reshape(func: Callable[..., Any], args: Sequence[Any]) -> bool:
    return (
        getattr(func, "__name__", "") in _RESHAPES
        and bool(args)
        and isinstance(args[0], QuantizedTensorBase)
    )


def _is_stray_view(value: object) -> bool:
    """Whether torch calls it a view of a quantized tensor, though it holds a copy of the values."""
    return (
        type(value) is Tensor and isinstance(value._base, QuantizedTensorBase) and not value.is_meta
    )
