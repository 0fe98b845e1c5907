"""The native module, the GPU, and Metal's compiler."""

from __future__ import annotations

import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import torch

from bitlathe_core import import_native
from bitlathe_core.errors import BackendAbsent, BitlatheError


@dataclass(frozen=True)
class Gpu:
    name: str
    cores: int
    """0 if macOS does not say, as in a virtual machine."""
    macos: str
    has_bfloat16: bool


def find_gpu() -> Gpu:
    """This Mac's GPU, or BackendAbsent with the reason."""
    if platform.system() != "Darwin":
        raise BackendAbsent(f"it needs a Mac with Apple silicon, and this is {platform.system()}")
    if platform.machine() != "arm64":
        raise BackendAbsent(
            f"it needs Apple silicon, and this Python is for {platform.machine()}; unless this is "
            "an Intel Mac, install an arm64 Python, which runs without Rosetta"
        )
    mps, macos = torch.backends.mps, platform.mac_ver()[0]
    if not mps.is_built():
        raise BackendAbsent(
            f"torch {torch.__version__} was built without MPS; run: pip install --upgrade torch"
        )
    if not mps.is_available():
        raise BackendAbsent(
            f"torch finds no Metal GPU on macOS {macos}; it needs macOS 14 or later, and a "
            "virtual machine may have none"
        )
    return Gpu(mps.get_name(), mps.get_core_count(), macos, mps.is_macos_or_newer(14, 0))


@cache
def native() -> Any:
    return import_native("bitlathe_mps")


def native_dtype(dtype: torch.dtype) -> Any:
    return getattr(native().Dtype, str(dtype).removeprefix("torch."))


@cache
def compiled(shader: str, prelude: str, name: str) -> Callable[..., None]:
    """A kernel of a specialised shader. Calling it adds it to torch's own command buffer."""
    function: Callable[..., None] = getattr(_library(shader, prelude), name)
    return function


@cache
def _library(shader: str, prelude: str) -> Any:
    try:
        return torch.mps.compile_shader(prelude + read("weight.metal") + read(shader))
    except (RuntimeError, SyntaxError) as error:
        raise BitlatheError(
            f"Metal could not compile {shader}; set BITLATHE_DISABLE=mps to do without it.\n"
            f"{error}\nIt was specialised with:\n{prelude}"
        ) from error


def read(shader: str) -> str:
    text = (files("bitlathe_mps") / "_device" / shader).read_text(encoding="utf-8")
    return f'#line 1 "{shader}"\n{text}'
