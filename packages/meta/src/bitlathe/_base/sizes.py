"""Sizes in bytes, as people write them."""

from __future__ import annotations

import re

_SIZE = re.compile(r"(?i)\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*")


def parse_size(name: str, text: str) -> int:
    """A GB is 1000 ** 3 bytes, and a GiB 1024 ** 3."""
    if found := _SIZE.fullmatch(text):
        number, prefix, binary = found.groups()
        unit: int = (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower())
        if size := int(float(number) * unit):
            return size
    raise ValueError(f"{name} must be a size such as 4GB or 500MiB, got {text!r}")
