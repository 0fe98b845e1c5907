"""The layout that the kernels read. csrc/layout.h describes it."""

from __future__ import annotations

from array import array
from functools import lru_cache

import torch

from bitlathe_core.contract import Layout, Parts
from bitlathe_core.format import StoredWeight, WeightInfo
from bitlathe_core.tensors import check_memory
from bitlathe_cpu._bindings import native, native_dtype
from bitlathe_cpu._memory import new_bytes
from bitlathe_cpu._runtime import threads

_CPU = torch.device("cpu")


def native_encoding(info: WeightInfo) -> tuple[tuple[float, ...], int, int]:
    table, zero, block_groups = info.encoding
    return table or (), -1 if zero is None else zero, block_groups


@lru_cache(1024)
def native_layout(info: WeightInfo) -> native.Layout:
    sizes, dtype = (info.n, info.k, info.bits, info.group_length), native_dtype(info.scale_dtype)
    table, zero, block_groups = native_encoding(info)
    return native.Layout(*sizes, dtype, array("f", table).tobytes(), zero, block_groups)


def address_of(tensor: torch.Tensor, nbytes: int) -> int:
    """The address of a tensor, once it is sure that native code can use `nbytes` from there."""
    check_memory("cpu", tensor, nbytes, _CPU)
    return tensor.data_ptr()


class _Panels(Layout):
    name = "cpu-panels"

    def pack(self, weight: StoredWeight, info: WeightInfo) -> Parts:
        layout = native_layout(info)
        sources = stored_addresses(weight, info)
        panels = new_bytes(layout.bytes)
        layout.pack(threads(), *sources, panels.data_ptr())
        return (panels,)

    def unpack(self, parts: Parts, info: WeightInfo) -> StoredWeight:
        layout = native_layout(info)
        (panels,) = parts
        source = address_of(panels, layout.bytes)
        weight = StoredWeight(
            *(panels.new_empty(info.n, length, dtype=dtype) for dtype, length in info.stored_rows)
        )
        layout.unpack(threads(), source, *stored_addresses(weight, info))
        return weight


def stored_addresses(weight: StoredWeight, info: WeightInfo) -> tuple[int, int, int]:
    codes, scales, offsets = map(address_of, weight, info.stored_bytes)
    return codes, scales, offsets


PANELS: Layout = _Panels()
