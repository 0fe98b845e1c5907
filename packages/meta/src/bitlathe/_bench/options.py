"""Turns the text of the command's options into values."""

from __future__ import annotations

import os
import re
from pathlib import Path

import torch

from bitlathe_core.format import FLOAT_DTYPES
from bitlathe_core.tensors import dtype_name


def _bad(option: str, text: object, allowed: str) -> ValueError:
    return ValueError(f"bench: {option} got {text!r}; give {allowed}")


def names(text: str) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in text.split(",")))


def widths(text: str) -> list[int]:
    found: set[int] = set()
    for part in names(text):
        match = re.fullmatch(r"([1-8])(?:-([1-8]))?", part)
        if not match or match[1] > (match[2] or "8"):
            raise _bad("--bits", text, "widths from 1 to 8, such as 4 or 2,4 or 1-8")
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(found)


def rows(text: str) -> list[int]:
    if not all(re.fullmatch(r"[1-9][0-9]*", part) for part in names(text)):
        raise _bad("--rows", text, "positive whole numbers, such as 1,8,512")
    return [int(part) for part in names(text)]


def shapes(text: str) -> list[tuple[int, int]]:
    found = []
    for part in names(text):
        match = re.fullmatch(r"([1-9][0-9]*)x([1-9][0-9]*)", part)
        if not match:
            raise _bad("--shapes", text, "outputs x inputs, such as 4096x4096,1536x576")
        found.append((int(match[1]), int(match[2])))
    return found


def group_size(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not re.fullmatch(r"[1-9][0-9]*", text) or int(text) % 16:
        raise _bad("--group-size", text, "a positive multiple of 16, or none for one group per row")
    return int(text)


def dtype(text: str) -> torch.dtype:
    known = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
    if text not in known:
        raise _bad("--dtype", text, " or ".join(known))
    return known[text]


def seconds(value: float) -> float:
    if not 0 <= value < float("inf"):
        raise _bad("--seconds", value, "a finite number that is 0 or more")
    return value


def check_writable(option: str, path: Path) -> None:
    """So that a mistyped folder is found before the run, and not after it."""
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise _bad(option, str(path), "the name of a file in a folder that you can write to")
