"""The native module, which is imported when it is first used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bitlathe_core import import_native

__all__ = ["native"]

if TYPE_CHECKING:
    from bitlathe_arrayfire import _native as native
else:
    native = import_native("bitlathe_arrayfire", lazy=True)
