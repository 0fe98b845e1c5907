"""Showing an answer as Markdown while it arrives.

A terminal cannot redraw what has scrolled away. So each finished block is printed for good, and
only the last one is drawn again as it grows.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import groupby

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

from bitlathe._chat.answers import Piece
from bitlathe._cli.output import printable

_SECONDS_BETWEEN_DRAWS = 0.08
# With HTML on, rich would leave out anything in angle brackets.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable("reference")  # the same, for a line such as "[1]: a note"


def show_as_markdown(pieces: Iterable[Piece]) -> None:
    console = Console()
    for is_thought, some in groupby(pieces, lambda piece: bool(piece.reasoning)):
        texts = (printable(piece.reasoning or piece.text) for piece in some)
        if is_thought:
            for text in texts:
                console.out(text, style="dim", highlight=False, end="")
            console.line(2)
        else:
            _show_blocks(console, texts)


def _show_blocks(console: Console, texts: Iterable[str]) -> None:
    unfinished, drawn = "", 0.0
    live = Live(console=console, auto_refresh=False, transient=True)
    try:
        with live:
            for text in texts:
                unfinished += text
                if time.monotonic() - drawn < _SECONDS_BETWEEN_DRAWS:
                    continue
                finished, unfinished = _split(unfinished)
                lines = _lines(console, unfinished)[-max(1, console.height - 2) :]
                live.update(SegmentLines(lines, new_lines=True))
                if finished:
                    console.print(SegmentLines([*_lines(console, finished), []], new_lines=True))
                live.refresh()
                drawn = time.monotonic()
    finally:
        console.print(SegmentLines(_lines(console, unfinished), new_lines=True))


def _split(text: str) -> tuple[str, str]:
    """Before its last block. A line that is unfinished may yet belong to the block above it."""
    *lines, last = text.split("\n")
    tokens = _PARSER.parse("\n".join(lines))
    start = max((token.map[0] for token in tokens if token.map and not token.level), default=0)
    return "\n".join(lines[:start]).strip("\n"), "\n".join([*lines[start:], last])


def _lines(console: Console, text: str) -> list[list[Segment]]:
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(text)
    for token in markdown.parsed:
        for child in token.children or ():
            if child.type == "softbreak":  # a model means its line ends, as in a poem
                child.type = "hardbreak"
    lines = console.render_lines(markdown, pad=False)
    while lines and not "".join(segment.text for segment in lines[0]).strip():
        del lines[0]
    return lines
