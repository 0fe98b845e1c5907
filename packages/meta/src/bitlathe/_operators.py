"""The torch operators that stand for our kernels in graphs and in autograd.

An operator takes a weight as a list of tensors and a `form`: a line of JSON that says what they
are. Exported programs hold these schemas and forms, so both can only be added to.
"""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bitlathe._arguments import check_dense, check_device, check_float_dtype
from bitlathe._choice import home_layout
from bitlathe._matrix import Matrix, layouts, try_linear
from bitlathe_core.contract import STORED
from bitlathe_core.errors import CheckpointError
from bitlathe_core.format import WeightInfo

ops = torch.ops.bitlathe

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


class Form(NamedTuple):
    """All about a matrix's tensors but their values."""

    info: WeightInfo
    layout: str
    device_type: str | None
    """None for the stored format, which any device reads."""
    has_perm: bool
    tensors: tuple[tuple[torch.dtype, tuple[int, ...]], ...]


def stored_form(info: WeightInfo, has_perm: bool, **layout: object) -> str:
    return json.dumps({"info": [*info[:4], _name(info.scale_dtype)], "perm": has_perm, **layout})


# A compiled graph passes the very tensors of a live weight, which need no checks at each call.
_held: weakref.WeakValueDictionary[tuple[object, ...], Matrix] = weakref.WeakValueDictionary()


def enrol(matrix: Matrix) -> str:
    """Makes a weight's matrix known to the operators, and returns its form."""
    form = form_of(matrix)
    _held[(form, *map(id, matrix.tensors))] = matrix
    return form


def form_of(matrix: Matrix) -> str:
    info, has_perm = matrix.info, matrix.perm is not None
    if matrix.layout is STORED:
        return stored_form(info, has_perm)
    parts = [[_name(part.dtype), list(part.shape)] for part in matrix.parts]
    layout, device = matrix.layout.name, matrix.device.type
    return stored_form(info, has_perm, layout=layout, device=device, parts=parts)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def read_form(text: str) -> Form:
    form = json.loads(text)
    n, k, bits, group_size, scale_dtype = form["info"]
    info = WeightInfo(n, k, bits, group_size, getattr(torch, scale_dtype))
    if "layout" in form:
        tensors = [(getattr(torch, dtype), tuple(shape)) for dtype, shape in form["parts"]]
    else:
        tensors = [(torch.uint8, (n, info.row_bytes)), *[(info.scale_dtype, (n, info.groups))] * 2]
    if form["perm"]:
        tensors.append((torch.int32, (k,)))
    layout = form.get("layout", STORED.name)
    return Form(info, layout, form.get("device"), form["perm"], tuple(tensors))


def _matrix(operation: str, tensors: Sequence[Tensor], text: str) -> Matrix:
    """The matrix that a graph passed, which may have come from a file or been cast since."""
    matrix = _held.get((text, *map(id, tensors)))
    if matrix is not None:
        return matrix
    form = read_form(text)
    found = tuple([(tensor.dtype, tensor.shape) for tensor in tensors])
    if found != form.tensors:
        raise ValueError(
            f"{operation}: the weight's tensors must be {form.tensors}, got {found}; "
            "cast a model before exporting it, not after"
        )
    device = tensors[0].device
    for tensor in tensors[1:]:
        check_device(operation, "a tensor of the weight", tensor, device)
    layout = layouts.get(form.layout) or home_layout(form.info, device)
    if layout.name != form.layout or form.device_type not in (None, device.type):
        raise CheckpointError(
            f"{operation}: this graph holds a weight in the layout {form.layout!r} for "
            f"{form.device_type}, which no backend here reads on {device}; "
            "make the graph again with torch.export"
        )
    parts = tuple([tensor.contiguous() for tensor in tensors])
    if form.has_perm:
        return Matrix(form.info, layout, parts[:-1], parts[-1])
    return Matrix(form.info, layout, parts, None)


def check_linear(x: Tensor, bias: Tensor | None, info: WeightInfo, device: torch.device) -> None:
    check_dense("linear", "x", x)
    check_float_dtype("linear", "x", x.dtype)
    check_device("linear", "x", x, device)
    if x.ndim == 0 or x.shape[-1] != info.k:
        raise ValueError(
            f"linear: x must have shape [..., {info.k}] for a weight of shape "
            f"[{info.n}, {info.k}], got {list(x.shape)}"
        )
    if bias is not None:
        check_dense("linear", "bias", bias)
        check_float_dtype("linear", "bias", bias.dtype)
        check_device("linear", "bias", bias, device)
        if bias.shape != (info.n,):
            raise ValueError(f"linear: bias must have shape [{info.n}], got {list(bias.shape)}")


def check_indices(indices: Tensor, device: torch.device) -> None:
    check_dense("embedding", "indices", indices)
    if indices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"embedding: indices must be int64 or int32, got {indices.dtype}")
    check_device("embedding", "indices", indices, device)


def _linear(x: Tensor, weight: list[Tensor], form: str, bias: Tensor | None, exact: bool) -> Tensor:
    matrix = _matrix("linear", weight, form)
    if (output := try_linear(x, matrix, bias, exact)) is not None:
        return output
    check_linear(x, bias, matrix.info, matrix.device)
    return matrix.linear(x, None if bias is None else bias.to(x.dtype), exact)


def _linear_backward(grad: Tensor, weight: list[Tensor], form: str) -> Tensor:
    return grad @ _matrix("linear", weight, form).dequantize(grad.dtype)


def _embedding(indices: Tensor, weight: list[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    matrix = _matrix("embedding", weight, form)
    check_indices(indices, matrix.device)
    check_float_dtype("embedding", "dtype", dtype)
    return matrix.embedding(indices, dtype)


def _dequantize(weight: list[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    check_float_dtype("dequantize", "dtype", dtype)
    return _matrix("dequantize", weight, form).dequantize(dtype)


def split_experts(weight: Sequence[Tensor], forms: Sequence[str]) -> Iterator[list[Tensor]]:
    start = 0
    for form in forms:
        end = start + len(read_form(form).tensors)
        yield list(weight[start:end])
        start = end


def _grouped_linear(
    x: Tensor, ends: Tensor, weight: list[Tensor], forms: str, backward: bool, exact: bool
) -> Tensor:
    lines = forms.splitlines()
    info = read_form(lines[0]).info
    output = x.new_zeros(x.shape[0], info.k if backward else info.n)
    start = 0
    for tensors, form, end in zip(split_experts(weight, lines), lines, ends.tolist(), strict=True):
        if end > start:
            rows = x[start:end]
            output[start:end] = (
                _linear_backward(rows, tensors, form)
                if backward
                else _linear(rows, tensors, form, None, exact)
            )
            start = end
    return output


def _fake_linear(x: Tensor, weight: list[Tensor], form: str, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], read_form(form).info.n)


def _fake_linear_backward(grad: Tensor, weight: list[Tensor], form: str) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], read_form(form).info.k)


def _fake_embedding(indices: Tensor, weight: list[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    return indices.new_empty(*indices.shape, read_form(form).info.k, dtype=dtype)


def _fake_dequantize(weight: list[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    return weight[0].new_empty(read_form(form).info[:2], dtype=dtype)


def _fake_grouped_linear(
    x: Tensor, ends: Tensor, weight: list[Tensor], forms: str, backward: bool, exact: bool
) -> Tensor:
    info = read_form(forms.partition("\n")[0]).info
    return x.new_empty(x.shape[0], info.k if backward else info.n)


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1])
    ctx.form = inputs[2]


def _linear_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    weight = list(ctx.saved_tensors)
    needs_x, _, _, needs_bias, _ = ctx.needs_input_grad
    grad_x = ops.linear_backward(grad, weight, ctx.form) if needs_x else None
    grad_bias = grad.sum_to_size(grad.shape[-1:]) if needs_bias else None
    return grad_x, [None] * len(weight), None, grad_bias, None


def _linear_backward_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    weight = list(ctx.saved_tensors)
    return ops.linear(grad, weight, ctx.form, None, True), [None] * len(weight), None


def _keep_experts(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ends, weight, ctx.forms, ctx.is_backward, _ = inputs
    ctx.save_for_backward(ends, *weight)


def _grouped_linear_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    ends, *weight = ctx.saved_tensors
    grad_x = ops.grouped_linear(grad, ends, weight, ctx.forms, not ctx.is_backward, True)
    return grad_x, None, [None] * len(weight), None, None, None


# torch.library.custom_op would import dynamo at the first call.
_library = torch.library.Library("bitlathe", "DEF")


def _define(schema: str, real: Any, fake: Any, gradients: Any = None, keep: Any = None) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bitlathe::{name}", fake, lib=_library)
    if gradients is not None:
        torch.library.register_autograd(
            f"bitlathe::{name}", gradients, setup_context=keep, lib=_library
        )


_define(
    "linear(Tensor x, Tensor[] weight, str form, Tensor? bias, bool exact) -> Tensor",
    _linear,
    _fake_linear,
    _linear_gradients,
    _keep_weight,
)
# The same, for compiled inference, in which the autograd wrapper would cost more than the call.
_define(
    "linear_no_grad(Tensor x, Tensor[] weight, str form, Tensor? bias, bool exact) -> Tensor",
    _linear,
    _fake_linear,
)
# One operator, so that no compiler keeps the float weight from the forward pass for the backward.
_define(
    "linear_backward(Tensor grad, Tensor[] weight, str form) -> Tensor",
    _linear_backward,
    _fake_linear_backward,
    _linear_backward_gradients,
    _keep_weight,
)
# Rows ends[e - 1] to ends[e] of x go through expert e. `forms` has a line for each expert.
_define(
    "grouped_linear(Tensor x, Tensor ends, Tensor[] weight, str forms, bool backward, bool exact)"
    " -> Tensor",
    _grouped_linear,
    _fake_grouped_linear,
    _grouped_linear_gradients,
    _keep_experts,
)
_define(
    "embedding(Tensor indices, Tensor[] weight, str form, ScalarType dtype) -> Tensor",
    _embedding,
    _fake_embedding,
)
_define(
    "dequantize(Tensor[] weight, str form, ScalarType dtype) -> Tensor",
    _dequantize,
    _fake_dequantize,
)
