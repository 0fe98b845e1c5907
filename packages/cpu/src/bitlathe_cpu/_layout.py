"""The layout that the kernels read. csrc/layout.h describes it."""

from __future__ import annotations

import torch

from bitlathe_core.contract import Layout, Parts
from bitlathe_core.format import StoredWeight, WeightInfo
from bitlathe_core.tensors import check_memory
from bitlathe_cpu._bindings import native, native_dtype
from bitlathe_cpu._runtime import threads

_CPU = torch.device("cpu")


def native_layout(info: WeightInfo) -> native.Layout:
    dtype = native_dtype(info.scale_dtype)
    return native.Layout(info.n, info.k, info.bits, info.group_length, dtype)


def address_of(tensor: torch.Tensor, nbytes: int) -> int:
    """The address of a tensor, once it is sure that native code can use `nbytes` from there."""
    check_memory("cpu", tensor, nbytes, _CPU)
    return tensor.data_ptr()


class _Panels(Layout):
    name = "cpu-panels"

    def pack(self, weight: StoredWeight, info: WeightInfo) -> Parts:
        layout = native_layout(info)
        sources = stored_addresses(weight, info)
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
        layout.unpack(threads(), source, *stored_addresses(weight, info))
        return weight


def stored_addresses(weight: StoredWeight, info: WeightInfo) -> tuple[int, int, int]:
    codes, scales, offsets = map(address_of, weight, info.stored_bytes)
    return codes, scales, offsets


PANELS: Layout = _Panels()
