"""Compiles the OpenCL source in _device/ for ArrayFire's current device."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from bitlathe_arrayfire import _libraries
from bitlathe_arrayfire._bindings import native
from bitlathe_arrayfire._runtime import Device


def compiled(device: Device, name: str, macros: Mapping[str, int]) -> native.Kernel:
    """The kernel `name`, from the file of that name."""
    source = (Path(__file__).parent / "_device" / f"{name}.cl").read_text("utf-8")
    options = " ".join(f"-D {macro}={value}" for macro, value in macros.items())
    return native.Kernel(device.api, _libraries.opencl(), source, name, options)
