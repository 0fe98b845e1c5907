"""A weight as graphs hold it: a list of tensors, and a `form`, which says what they are.

A form is a line of JSON. Exported programs hold forms, so their fields can only be added to.
"""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe._arguments import check_device
from bitlathe._choice import home_layout
from bitlathe._matrix import Matrix, layouts
from bitlathe_core.contract import STORED
from bitlathe_core.errors import CheckpointError
from bitlathe_core.format import WeightInfo
from bitlathe_core.tensors import dtype_name


class Form(NamedTuple):
    """All about a matrix's tensors but their values."""

    info: WeightInfo
    layout: str
    device_type: str | None
    """None for the stored format, which any device reads."""
    has_perm: bool
    tensors: tuple[tuple[torch.dtype, tuple[int, ...]], ...]


def stored_form(info: WeightInfo, has_perm: bool, **layout: object) -> str:
    return json.dumps(
        {"info": [*info[:4], dtype_name(info.scale_dtype)], "perm": has_perm, **layout}
    )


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
    parts = [[dtype_name(part.dtype), list(part.shape)] for part in matrix.parts]
    layout, device = matrix.layout.name, matrix.device.type
    return stored_form(info, has_perm, layout=layout, device=device, parts=parts)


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


def matrix_of(operation: str, tensors: Sequence[Tensor], text: str) -> Matrix:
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


def split_experts(weight: Sequence[Tensor], forms: Sequence[str]) -> Iterator[list[Tensor]]:
    start = 0
    for form in forms:
        end = start + len(read_form(form).tensors)
        yield list(weight[start:end])
        start = end
