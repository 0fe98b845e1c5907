"""The manual's pages, and the parts of them that the tests read."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/*.md", "benchmarks/README.md")
    for path in sorted(ROOT.glob(pattern))
]

_FENCE = re.compile(r"^(?:`([\w.]+)`:\n\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    file: str | None
    """The name that stands alone above it, if it is a whole file."""
    language: str
    code: str
    line: int


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    text = read(page)
    found = _FENCE.finditer(text)
    return [Block(*block.groups(), text.count("\n", 0, block.start(3))) for block in found]


def examples(page):
    return [block for block in blocks(page) if block.language == "python"]


def prose(page):
    return _FENCE.sub("", read(page))


def rows(page, heading):
    """The cells of each row, in the tables whose first column has that heading."""
    tables = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", prose(page), re.MULTILINE)
    return [row.split("|")[1:-1] for table in tables for row in table.splitlines()]


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def sources():
    """Each module of the eight packages, installed or not, with its file."""
    for folder in ROOT.glob("packages/*/src"):
        for path in folder.rglob("*.py"):
            name = ".".join(path.relative_to(folder).with_suffix("").parts)
            yield name.removesuffix(".__init__"), path
