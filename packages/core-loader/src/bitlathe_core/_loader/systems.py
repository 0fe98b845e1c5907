"""What differs between Linux, macOS and Windows."""

from __future__ import annotations

import os
import platform
import struct
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple


class System(NamedTuple):
    format: str
    """That of its libraries: "ELF", "Mach-O" or "PE"."""
    filenames: tuple[str, ...]
    """The usual file names of the library `{}`."""
    foreign: str
    """Matches the file names that are meant for the other systems."""
    subfolders: tuple[str, ...]
    """Where libraries lie below the root of an installation."""
    variables: tuple[str, ...]
    """Those of its own search, which goes on to `folders`."""
    folders: tuple[str, ...]


_SUBFOLDERS = ("", "lib64", "lib", "bin")
LINUX = System(
    format="ELF",
    filenames=("lib{}.so", "lib{}.so.[0-9]*"),
    foreign=r"\.(dll|dylib)$",
    subfolders=_SUBFOLDERS,
    variables=("LD_LIBRARY_PATH",),
    folders=("/lib64", "/usr/lib64", "/lib", "/usr/lib", "/usr/local/lib"),
)
MACOS = System(
    format="Mach-O",
    filenames=("lib{}.dylib", "lib{}.[0-9]*.dylib"),
    foreign=r"\.dll$|\.so\.",
    subfolders=_SUBFOLDERS,
    variables=("DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH"),
    folders=("/opt/homebrew/lib", "/usr/local/lib", "/usr/lib"),
)
WINDOWS = System(
    format="PE",
    filenames=("{}.dll", "lib{}.dll", "{}[-_][0-9]*.dll", "lib{}[-_][0-9]*.dll"),
    foreign=r"\.(so|dylib)$|\.so\.",
    subfolders=(*_SUBFOLDERS, "bin/x64"),
    variables=("PATH",),
    folders=(),
)

LINKER_CACHE = Path("/etc/ld.so.cache")


def current() -> System:
    return {"darwin": MACOS, "win32": WINDOWS}.get(sys.platform, LINUX)


def architecture() -> str | None:
    """That of this process. For a rare one it is None, and the system's loader is the judge."""
    if sys.maxsize < 2**32:
        return None
    # An emulated process on Windows is told the hardware's architecture, not its own.
    name = sysconfig.get_platform() if sys.platform == "win32" else platform.machine()
    if name in ("x86_64", "win-amd64"):
        return "x86_64"
    return "arm64" if name in ("aarch64", "arm64", "win-arm64") else None


def folders() -> list[str]:
    """The folders that the system searches last."""
    system = current()
    triplet = sysconfig.get_config_var("MULTIARCH") if system is LINUX else None
    return [*([f"/lib/{triplet}", f"/usr/lib/{triplet}"] if triplet else []), *system.folders]


def system32() -> Path:
    return Path(os.environ.get("SYSTEMROOT") or "C:/Windows", "System32")


def linker_cache() -> list[str]:
    """The libraries that glibc's ldconfig has listed, in its order."""
    try:
        data = LINKER_CACHE.read_bytes()
        data = data[data.index(b"glibc-ld.so.cache1.1") :]  # An older format may come first.
        (count,) = struct.unpack_from("=I", data, 20)
        # An entry is flags, name, path, OS version and the CPU features that the file needs.
        entries = struct.iter_unpack("=8xI4xQ", data[48 : 48 + 24 * count])
        return [os.fsdecode(data[at : data.index(0, at)]) for at, needs in entries if not needs]
    except (OSError, ValueError, struct.error):
        return []
