"""Writes to a quantized tensor. Each takes effect or raises; none is lost.

Rounding the new values again would lose most of a small change, such as a merged adapter, so a
written tensor becomes a float one. Only a power of two changes the scales instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bitlathe._base.torch_internals import (
    DisableTorchFunctionSubclass,
    OpOverload,
    swap_tensor_impl,
    tree_leaves,
)
from bitlathe._weight.weight import QuantizedWeight
from bitlathe.nn._tensor.base import QuantizedTensorBase
from bitlathe_core.format import StoredWeight, join_levels, split_levels

_AUGMENTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
_WRITING_METHODS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED)}
_NOT_WRITING = {"requires_grad_", "detach_", "share_memory_"}
FIX = "assign to weight[...] or weight.data, or call bitlathe.dequantize(model) first"


def targets(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a torch function writes to, by torch's naming conventions."""
    name = getattr(func, "__name__", "").partition(".")[0]
    in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITING
    if in_place or name in _WRITING_METHODS or kwargs.get("inplace"):
        return tree_leaves(args[0] if args else kwargs.get("tensor"))
    return tree_leaves(kwargs["out"]) if "out" in kwargs else []


def replace_in_place(tensor: QuantizedTensorBase, values: Tensor) -> None:
    """Makes `tensor` into `values`, a tensor that nothing else holds, but keeps its identity."""
    with DisableTorchFunctionSubclass(), torch.inference_mode(False):
        if isinstance(tensor, torch.nn.Parameter):
            if type(values) is Tensor:
                values = torch.nn.Parameter(values, requires_grad=False)
            else:
                values._is_param = True
            values.requires_grad_(tensor.requires_grad)
            if tensor.grad is not None and tensor.shape == values.shape:
                values.grad = tensor.grad.to(values.device, values.dtype)
        if isinstance(values, QuantizedTensorBase):
            values._trains = values.requires_grad
        own = tensor._own_attributes()
        values.__dict__.update({k: v for k, v in tensor.__dict__.items() if k not in own})
        # torch.utils.swap_tensors refuses a tensor that has a view or was ever compiled.
        swap_tensor_impl(tensor, values)
        tensor.__class__, values.__class__ = values.__class__, tensor.__class__  # type: ignore[assignment]
        tensor.__dict__, values.__dict__ = values.__dict__, tensor.__dict__


def set_data(tensor: QuantizedTensorBase, values: object) -> None:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        found = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"a quantized weight's .data must be a float tensor, got {found}")
    if isinstance(values, type(tensor)):
        replace_in_place(tensor, values._like())
        return
    with torch.inference_mode(False):
        plain = values.as_subclass(Tensor).detach()
        replace_in_place(tensor, plain.clone() if plain.is_inference() else plain)


def rescale(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Does `weight.mul_` or `weight.div_` by a power of two, and says whether the call was that."""
    if func not in (Tensor.mul_, Tensor.div_) or kwargs or len(args) != 2:
        return False
    tensor, number = args
    if type(number) not in (int, float) or not 2**-16 <= number <= 2**16:
        return False
    is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor._trains  # type: ignore[attr-defined]
    if math.frexp(number)[0] != 0.5 or not is_frozen or tensor._parent or tensor.is_meta:
        return False
    if number != 1:
        factor = number if func is Tensor.mul_ else 1 / number
        replace_in_place(tensor, tensor._like(_times(tensor.quantized, factor)))
    return True


def _times(weight: QuantizedWeight, factor: float) -> QuantizedWeight:
    """The scales become float32 if their own dtype would round the product."""
    info, (codes, *parts) = weight._info, weight._stored()
    is_joined = bool(info.encoding.block_groups)
    levels = [split_levels(it, info) if is_joined and it.numel() else (None, it) for it in parts]
    products = [floats.float() * factor for _, floats in levels]
    if not all(torch.equal(it.to(info.scale_dtype).float(), it) for it in products):
        info = info._replace(scale_dtype=torch.float32)
    dtype = info.stored_rows[1][0]
    scales, offsets = (
        it.to(dtype) if multiples is None else join_levels(multiples, it.to(info.scale_dtype))
        for (multiples, _), it in zip(levels, products, strict=True)
    )
    return QuantizedWeight._pack(StoredWeight(codes, scales, offsets), info, weight.perm)


def make_float(tensor: QuantizedTensorBase) -> None:
    """Turns a quantized tensor, and any that it is a view of, into float tensors in place."""
    parent, weight = tensor._parent or (tensor, None)
    is_current = getattr(parent, "quantized", None) is weight and parent is not tensor
    with torch.inference_mode(False), torch.no_grad():
        if is_current and parent.dtype == tensor.dtype:
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            make_float(parent)
            replace_in_place(tensor, parent.detach().as_strided(*view).detach())
        elif weight is None or isinstance(tensor, torch.nn.Parameter):
            replace_in_place(tensor, tensor.dequantize())
        else:
            raise RuntimeError(
                f"cannot write to this view of a quantized weight that has since changed; {FIX}"
            )


def writes_to(
    func: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> bool:
    """Whether an operator writes to a quantized tensor."""
    if not func._schema.is_mutable:
        return False
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            if any(isinstance(leaf, QuantizedTensorBase) for leaf in tree_leaves(value)):
                return True
    return False


def refuse(func: OpOverload, args: Sequence[Any]) -> Any:
    """Answers a write from inside torch, where it is too late to change the tensor's type."""
    if func is torch.ops.aten.detach_.default:
        return args[0]
    # DistributedDataParallel copies the first rank's parameters over every rank's equal ones.
    if func is torch.ops.aten.copy_.default and torch.equal(args[0], args[1]):
        return args[0]
    raise RuntimeError(f"{func} cannot write to a quantized weight; {FIX}")
