"""The native module, which is imported when it is first used."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import torch

from bitlathe_core import import_native
from bitlathe_core.tensors import dtype_name

__all__ = ["native", "native_dtype"]

if TYPE_CHECKING:
    from bitlathe_cpu import _native as native
else:
    native = import_native("bitlathe_cpu", lazy=True)


@cache
def native_dtype(dtype: torch.dtype) -> native.Dtype:
    return native.Dtype[dtype_name(dtype)]
