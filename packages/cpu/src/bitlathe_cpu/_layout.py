"""The layout that the kernels read. csrc/layout.h describes it."""

from __future__ import annotations

from typing import Any

import torch

from bitlathe_core.contract import Layout, Parts
from bitlathe_core.format import StoredWeight, WeightInfo
from bitlathe_cpu._runtime import native, native_dtype, threads


def native_layout(info: WeightInfo) -> Any:
    dtype = native_dtype(info.scale_dtype)
    return native().Layout(info.n, info.k, info.bits, info.group_length, dtype)


def address_of(tensor: torch.Tensor, nbytes: int) -> int:
    """The address of a tensor, once it is sure that native code can use `nbytes` from there."""
    if tensor.nbytes != nbytes or not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(
            f"the cpu kernels need {nbytes} contiguous bytes on the CPU, got a {tensor.dtype} "
            f"tensor of shape {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.data_ptr()


class _Panels(Layout):
    name = "cpu-panels"

    def pack(self, weight: StoredWeight, info: WeightInfo) -> Parts:
        layout = native_layout(info)
        sources = _addresses(weight, info)
        panels = weight.codes.new_empty(layout.bytes)
        layout.pack(threads(), *sources, panels.data_ptr())
        return (panels,)

    def unpack(self, parts: Parts, info: WeightInfo) -> StoredWeight:
        layout = native_layout(info)
        (panels,) = parts
        source = address_of(panels, layout.bytes)
        scales = panels.new_empty(info.n, info.groups, dtype=info.scale_dtype)
        codes = panels.new_empty(info.n, info.row_bytes, dtype=torch.uint8)
        weight = StoredWeight(codes, scales, torch.empty_like(scales))
        layout.unpack(threads(), source, *_addresses(weight, info))
        return weight


def _addresses(weight: StoredWeight, info: WeightInfo) -> list[int]:
    factor_bytes = info.groups * info.scale_dtype.itemsize
    row_bytes = (info.row_bytes, factor_bytes, factor_bytes)
    return [address_of(t, info.n * size) for t, size in zip(weight, row_bytes, strict=True)]


PANELS: Layout = _Panels()
