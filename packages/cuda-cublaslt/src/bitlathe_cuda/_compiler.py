"""Compiles one specialisation of a kernel in _device/ with NVRTC, and keeps it on disk."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from bitlathe_core import Library
from bitlathe_core.cache import cached_file
from bitlathe_cuda._bindings import native
from bitlathe_cuda._signatures import FILES


class Variant(NamedTuple):
    """A kernel, and the constants of its settings.h: `row_tiles` becomes kRowTiles."""

    kernel: str
    bits: int = 0
    scale_type: int = 0
    group: int = 0
    zero: int = 0
    block_groups: int = 0
    table: int = 0
    type: int = 0
    pieces: int = 0
    tiles: int = 0
    row_tiles: int = 0
    stages: int = 0
    max_warps: int = 0

    def constants(self) -> dict[str, int]:
        names = ("k" + field.title().replace("_", "") for field in self._fields[1:])
        return dict(zip(names, self[1:], strict=True))


@cache
def sources() -> dict[str, str]:
    entries = (files("bitlathe_cuda") / "_device").iterdir()
    texts = {it.name: it.read_text("utf-8") for it in entries if it.name.endswith((".cu", ".cuh"))}
    return dict(sorted(texts.items()))


def target(capability: int, known: Sequence[int]) -> str | None:
    """A cubin runs on later minor versions. For a later major, the driver compiles PTX."""
    best = max((it for it in known if 80 <= it <= capability), default=None)
    if best is None:
        return None
    return f"sm_{best}" if best // 10 == capability // 10 else f"compute_{best}"


class Compiler:
    def __init__(self, library: Library) -> None:
        self._nvrtc = native.Nvrtc.bind(library)
        # The version has no patch number, so the file's size stands in for one.
        self._identity = library.version, library.path.stat().st_size
        self.architectures = self._nvrtc.architectures()

    def compile(self, variant: Variant, target: str, options: Sequence[str] = ()) -> native.Output:
        return self._nvrtc.compile(*_job(variant, target, options))

    def image(self, variant: Variant, target: str) -> bytes:
        """The cubin or PTX, from the cache if it is there."""
        file = cached_file(
            "cuda",
            f"{FILES[variant.kernel]}.{target}",
            repr((self._identity, _job(variant, target, ()))),
            lambda path: path.write_bytes(self.compile(variant, target).image),
        )
        return file.read_bytes()


def _job(
    variant: Variant, target: str, options: Sequence[str]
) -> tuple[str, dict[str, str], list[str]]:
    constants = variant.constants().items()
    settings = "".join(f"[[maybe_unused]] constexpr int {k} = {v};\n" for k, v in constants)
    flags = [f"--gpu-architecture={target}", "--std=c++17", *options]
    return f"{FILES[variant.kernel]}.cu", sources() | {"settings.h": settings}, flags
