"""Finds CANN's runtime, and the library of our kernels."""

from __future__ import annotations

import glob
from functools import cache
from pathlib import Path

from bitlathe_ascend._bindings import native
from bitlathe_ascend._compiler import Options, Toolchain, cann_roots, library_name
from bitlathe_core import Library, LibrarySpec, load_library
from bitlathe_core.cache import cached_file


def acl_library() -> Library:
    """The copy that torch_npu has loaded."""
    spec = LibrarySpec(
        "ascendcl",
        filenames=["libascendcl.so"],
        symbols=native.acl_symbols(),
        folders=[str(root) for root in cann_roots()],
        fix="install a CANN release that supports this chip, and source its set_env.sh",
    )
    return load_library(spec)


def kernel_file(options: Options) -> Path:
    """The wheel's library if it was built with these options, or else one from the cache."""
    name = library_name(options)
    prebuilt = Path(native.__file__).parent / "prebuilt" / name
    if prebuilt.is_file():
        return prebuilt
    toolchain = Toolchain.find()
    key = name + toolchain.identity()
    return cached_file("ascend", name, key, lambda file: toolchain.compile(options, file))


@cache
def kernel_library() -> Library:
    file = kernel_file(Options.from_environment())
    spec = LibrarySpec(
        "bitlathe_ascend",
        filenames=[file.name],
        symbols=native.kernel_symbols(),
        folders=[glob.escape(str(file.parent))],
        fix="source CANN's set_env.sh; after a change of CANN, reinstall bitlathe-ascend",
    )
    return load_library(spec)
