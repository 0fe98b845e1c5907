"""The choice of library, with the names of ArrayFire's Python wrapper."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

from bitlathe_arrayfire import _runtime
from bitlathe_arrayfire._libraries import BackendType
from bitlathe_core import Library


class Backend:
    """A view of the library in use, which follows `set_backend`.

    The unified library answers the queries for all its backends, and any other about itself.
    """

    @property
    def backend_type(self) -> BackendType:
        return _runtime.current().kind

    @property
    def clib(self) -> ctypes.CDLL:
        return _clib(_runtime.current().library.path)

    @property
    def library(self) -> Library:
        """The file, its version, and how it was found."""
        return _runtime.current().library

    def get_active_backend(self) -> BackendType:
        """The backend that computes for this thread."""
        return BackendType(_runtime.current().api.active_backend())

    def get_available_backends(self) -> list[BackendType]:
        mask = _runtime.current().api.available_backends()
        return [kind for kind in BackendType if kind.value & mask]

    def get_backend_count(self) -> int:
        return _runtime.current().api.backend_count()

    def get_backend_id(self, array: ctypes.c_void_p) -> BackendType:
        """The backend of a live `af_array`."""
        return BackendType(_runtime.current().api.backend_of(_handle("get_backend_id", array)))

    def get_device_id(self, array: ctypes.c_void_p) -> int:
        """The device of a live `af_array`."""
        return _runtime.current().api.device_of(_handle("get_device_id", array))

    def __repr__(self) -> str:
        return f"<ArrayFire backend {self.backend_type.name}: {self.library.path}>"


_backend = Backend()


def get_backend() -> Backend:
    """The backend in use. Unless one was set, the first in `BackendType` that has a device."""
    _runtime.current()
    return _backend


def set_backend(backend_type: BackendType) -> None:
    """Changes the library for every thread. Weights leave the old device, and follow on next use.

    Raises LibraryNotFound, or BackendAbsent if it has no device, and then nothing has changed.
    """
    if not isinstance(backend_type, BackendType):
        allowed = ", ".join(map(str, BackendType))
        raise TypeError(f"set_backend: got {backend_type!r}; pass one of {allowed}")
    _runtime.switch(backend_type)


@cache
def _clib(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _handle(operation: str, array: object) -> int:
    """ArrayFire reads through a handle unchecked, so a bare integer is not taken for one."""
    if not isinstance(array, ctypes.c_void_p):
        raise TypeError(f"{operation}: got {array!r}; pass an af_array as a ctypes.c_void_p")
    if not array.value:
        raise ValueError(f"{operation}: the af_array is null; pass one that ArrayFire has made")
    return array.value
