"""How much memory this process can still take."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CGROUP_FILES = {
    # By a line's controller: its limit, its use, and the part of that which is only cached files.
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: torch.device) -> int:
    """On the host, the least that the machine, a container and a limit on addresses leave."""
    module = torch.get_device_module(device)
    if device.type != "cpu" and hasattr(module, "mem_get_info"):
        unused = module.memory_reserved(device) - module.memory_allocated(device)
        return int(module.mem_get_info(device)[0] + unused)
    import psutil

    return _within_limits(psutil.virtual_memory().available)


def most_bytes(device: torch.device) -> int:
    """What would be free if other programs gave way. On the host, swap counts."""
    module = torch.get_device_module(device)
    if device.type != "cpu" and hasattr(module, "mem_get_info"):
        return int(module.mem_get_info(device)[1])
    import psutil

    return _within_limits(psutil.virtual_memory().total + psutil.swap_memory().free)


def _within_limits(nbytes: int) -> int:
    import psutil

    limits = [nbytes]
    if sys.platform == "linux":
        process = psutil.Process()
        if (addresses := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(addresses - process.memory_info().vms)
        with suppress(OSError):
            limits += _left_by_cgroups()
    return max(0, int(min(limits)))


def _left_by_cgroups() -> Iterator[int]:
    for line in _OWN_CGROUPS.read_text(encoding="utf-8").splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, used, cached = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / it for it in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # no such group, or a limit of "max"
                words = (folder / "memory.stat").read_text(encoding="utf-8").split()
                left = int((folder / limit).read_bytes()) - int((folder / used).read_bytes())
                yield left + int(dict(zip(words[::2], words[1::2], strict=True))[cached])


def is_shortage(error: BaseException) -> bool:
    """On the host, torch says so in a plain RuntimeError."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def size_text(nbytes: float) -> str:
    """Such as "4.0 GB"."""
    scale, unit = (1e9, "GB") if nbytes >= 1e9 else (1e6, "MB") if nbytes >= 1e6 else (1e3, "kB")
    return f"{nbytes / scale:.1f} {unit}"
