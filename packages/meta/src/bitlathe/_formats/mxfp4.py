"""MXFP4, as gpt-oss stores its experts.

NAME_blocks  [E, N, K / 32, 16]  two codes in a byte
NAME_scales  [E, N, K / 32]      exponents of two
"""

from __future__ import annotations

from collections.abc import Iterator

from bitlathe._conversion.entry import Entry
from bitlathe._conversion.settings import Settings
from bitlathe._formats.small_floats import fp4
from bitlathe._formats.tensors import Tensors


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    for name in tensors.layers("_blocks"):
        codes, scales = (tensors.take(f"{name}_{part}", ["U8"]) for part in ("blocks", "scales"))
        yield name, fp4(codes, scales, 32)
