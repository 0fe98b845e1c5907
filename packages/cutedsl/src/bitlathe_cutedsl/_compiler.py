"""Compiles a variant on first use, and keeps it as an object file in bitlathe's cache."""

from __future__ import annotations

import platform
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from bitlathe_core import require_package
from bitlathe_core.cache import cached_file
from bitlathe_cutedsl._gate import GATE
from bitlathe_cutedsl._variant import Variant

_lock = threading.Lock()  # the DSL has one tracing state for the whole process
_loaded: dict[tuple[Variant, str], Callable[..., object]] = {}


def launcher(variant: Variant, target: str) -> Callable[..., object]:
    """`_device.linear.launch`, compiled. It stays loaded, since a CUDA graph may refer to it."""
    from cutlass import cute

    with _lock:
        if (variant, target) not in _loaded:
            file = object_file(variant, target)
            module = cute.runtime.load_module(str(file), enable_tvm_ffi=True)
            _loaded[variant, target] = module[str(variant)]
        return _loaded[variant, target]


def object_file(variant: Variant, target: str) -> Path:
    """The launcher and its cubin. Making it needs no GPU."""

    def make(path: Path) -> None:
        from cutlass import cute

        from bitlathe_cutedsl._device.linear import specialize

        options = f"--enable-tvm-ffi --gpu-arch {target}"
        compiled = cute.compile(*specialize(variant), options=options)
        compiled.export_to_c(str(path), function_name=str(variant))

    return cached_file(GATE.name, f"{variant}.{target}.o", _fingerprint(), make)


@cache
def _fingerprint() -> str:
    """All that an object file depends on, besides what its name says."""
    import cutlass

    versions = [require_package(package) for package in GATE.packages]
    sources = [file.read_text("utf-8") for file in sorted(Path(__file__).parent.rglob("*.py"))]
    return repr((versions, str(cutlass.CUDA_VERSION), _processor(), sources))


def _processor() -> str:
    """The DSL tunes a launcher for this processor, and unlike machines may share a cache."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return platform.machine() + platform.processor()
