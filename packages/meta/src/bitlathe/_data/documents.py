"""Reading a file of text or JSON Lines as people really save it, a block at a time."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from bitlathe._data.encodings import decode
from bitlathe._data.records import Document, documents_in

_BLOCK = 1 << 20
_LONGEST_RECORD = 64 << 20
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff\x1e]+|(?:#|//|```).*)*")
_DECODER = json.JSONDecoder(strict=False)


def read_documents(path: Path, note: Callable[[str], None]) -> Iterator[Document]:
    """The texts and conversations in a file. `note` is told of any guess.

    A long plain text comes as several documents, cut at line ends.
    """
    blocks = _blocks(path, note)
    first = next(blocks, "")
    blocks = chain([first], blocks)
    found = _json_documents(path, blocks, note) if _is_json(path, first) else _passages(blocks)
    documents = filter(None, found)
    if (document := next(documents, None)) is None:
        raise ValueError(f"{path} holds no text; name a file of text or JSON Lines")
    return chain([document], documents)


def _blocks(path: Path, note: Callable[[str], None]) -> Iterator[str]:
    try:
        with path.expanduser().open("rb") as file:
            stream: Any = gzip.GzipFile(fileobj=file) if file.peek()[:2] == b"\x1f\x8b" else file
            stream = io.BufferedReader(stream, _BLOCK)
            yield from decode(stream, str(path), note, lambda text: text.read(_BLOCK))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file ({error}); copy it again") from None


def _passages(blocks: Iterator[str]) -> Iterator[str]:
    text = next(blocks)
    for block in blocks:
        end = text.rfind("\n") + 1 or len(text)
        yield text[:end].strip()
        text = text[end:] + block
    yield text.strip()


def _is_json(path: Path, start: str) -> bool:
    """By its name, or else by a first line that is a record. Prose may begin with a bracket."""
    if Path(path.name.lower().removesuffix(".gz")).suffix in _JSON_SUFFIXES:
        return True
    if not re.match(r'\s*(\[\s*)?\{\s*"', start):
        return False
    try:
        _DECODER.raw_decode(start.lstrip())
    except (ValueError, RecursionError) as error:
        return len(start) > _BLOCK // 2 and _is_cut_off(error)
    return True


def _is_cut_off(error: Exception) -> bool:
    """Whether more text could mend the value."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < 16
    )


def _json_documents(
    path: Path, blocks: Iterator[str], note: Callable[[str], None]
) -> Iterator[Document]:
    """A record may have a line to itself, or be spread over many."""
    text, position, earlier_lines, in_array, has_ended = "", 0, 0, False, False
    has_skipped = False

    def read_more() -> None:
        """At least doubles what is left, so that a long record is parsed only a few times."""
        nonlocal text, position, earlier_lines, has_ended
        earlier_lines += text.count("\n", 0, position)
        text, position = text[position:], 0
        if len(text) > _LONGEST_RECORD:
            raise refusal(0, f"the record has over {_LONGEST_RECORD:,} characters; use JSON Lines")
        more = [next(blocks, None) for _ in range(len(text) // _BLOCK + 1)]
        text, has_ended = "".join([text, *filter(None, more)]), None in more

    def line(at: int) -> int:
        return earlier_lines + text.count("\n", 0, at) + 1

    def refusal(at: int, problem: object) -> ValueError:
        return ValueError(f"{path}, line {line(at)}: {problem}")

    while True:
        start = gap.end() if (gap := _BETWEEN_RECORDS.match(text, position)) else position
        if not has_ended and len(text) - start < _BLOCK // 2:
            read_more()
        elif start == len(text):
            if in_array:
                raise refusal(start, "the array is not closed; repair it")
            return
        elif in_array and text[start] == "]":
            position, in_array = start + 1, False
        else:
            try:
                record, position = _DECODER.raw_decode(text, start)
                documents = documents_in(record)
                if not (any(documents) or has_skipped):
                    has_skipped = True
                    note(f"{path}, line {line(start)}: skipping this and any record with no text")
                yield from documents
            except RecursionError:
                raise refusal(start, "the record is nested too deeply; flatten it") from None
            except json.JSONDecodeError as error:
                if has_ended or not _is_cut_off(error):
                    raise refusal(
                        start,
                        f"the record is not JSON ({error.msg}: line {line(error.pos)} column "
                        f"{error.colno}); repair it, or give a file of plain text a name that "
                        "ends in .txt",
                    ) from None
                if text[start] == "[" and not in_array:  # a long array, read item by item
                    position, in_array = start + 1, True
                else:
                    read_more()
            except ValueError as error:
                raise refusal(start, error) from None
