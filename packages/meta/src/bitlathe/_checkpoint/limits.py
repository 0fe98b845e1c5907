"""Limits on a config. Libraries build whatever one asks for, however long that takes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitlathe._checkpoint.files import read_object
from bitlathe_core.errors import CheckpointError

MAX_DEPTH, MAX_VALUES = 32, 1_000_000
_COUNTS = {
    re.compile(r"(^|_)(layers?|blocks|depths?)$|^layers_per_block$"): 1024,
    re.compile(r"(^|_)experts$"): 16_384,
    re.compile(r"^num_labels$"): 200_000,
}


def read_config(path: Path) -> dict[str, Any]:
    config = read_object(path)
    check_limits(path, config)
    return config


def check_limits(path: Path, config: dict[str, Any]) -> None:
    for count, (key, value, depth) in enumerate(_walk(config), 1):
        if count > MAX_VALUES:
            raise CheckpointError(f"{path} has more values than the limit of {MAX_VALUES:,}")
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels")
        for pattern, limit in _COUNTS.items() if isinstance(value, int | float) else ():
            if value > limit and pattern.search(key):
                raise CheckpointError(f"{path} has {key} {value}, over the limit of {limit:,}")


def _walk(owner: Any, key: str = "", depth: int = 1) -> Iterator[tuple[str, Any, int]]:
    """Every key, value and depth within a config. The items of a list have the list's key."""
    for name, value in owner.items() if isinstance(owner, dict) else ((key, it) for it in owner):
        yield name, value, depth
        if isinstance(value, dict | list):
            yield from _walk(value, name, depth + 1)
