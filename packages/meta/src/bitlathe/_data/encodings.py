"""Turning the bytes of a file or a pipe into text."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import chardet

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Exports and terminal logs hold these, and chardet would take a short text with one for binary.
_STRAY_CONTROLS = bytes.maketrans(b"\x1a\x1b\x1e", b"   ")
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
_OTHER_SCRIPT = re.compile(r"(?!(.)\1\1)[\udc80-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")
"""No Western text has these. Which code page they are in cannot be told from a few words."""


def decoded(data: bytes, name: str) -> str:
    """The text of a whole file."""
    stream = io.BufferedReader(io.BytesIO(data), max(1, len(data)))
    return "".join(decode(stream, name, lambda remark: None, lambda text: text.read()))


def decode(
    stream: Any, name: str, note: Callable[[str], None], read: Callable[[TextIO], str]
) -> Iterator[str]:
    """A buffered stream's text, in the parts that `read` takes. `note` is told of any guess."""
    has_remarked, lines = False, 0
    text = io.TextIOWrapper(stream, *_encoding(name, stream.peek()))
    while block := read(text):
        remark = None
        if damaged := block.count("\ufffd"):
            remark = f"{name} has at least {damaged} damaged characters, read as U+FFFD"
        if found := _OTHER_SCRIPT.search(block):
            line = lines + block.count("\n", 0, found.start()) + 1
            raise _not_text(f"{name}, line {line},")
        block, count = _NOT_UTF_8.subn(_as_windows_1252, block)
        lines += block.count("\n")
        if count:
            remark = f"{name} has bytes that are not UTF-8, which are read as Windows-1252"
        if remark and not has_remarked:
            has_remarked = True
            note(remark)
        yield block.replace("\0", "").lstrip("\ufeff").removesuffix("\x1a")  # DOS's EOF


def _encoding(name: str, start: bytes) -> tuple[str, str]:
    """The codec, and what it is to do with bytes that it cannot read."""
    sample = start.translate(_STRAY_CONTROLS)
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(sample) + 1)
    if (encoding := found["encoding"]) is None:
        raise _not_text(name)
    # This is also chardet's answer for ASCII, and for UTF-8 with one wrong byte.
    return ("utf-8", "surrogateescape") if encoding == "Windows-1252" else (encoding, "replace")


def _as_windows_1252(byte: re.Match[str]) -> str:
    return byte[0].encode("ascii", "surrogateescape").decode("cp1252", "replace")


def _not_text(name: str) -> ValueError:
    return ValueError(f"{name} is not text in UTF-8 or UTF-16; save it as one of those")
