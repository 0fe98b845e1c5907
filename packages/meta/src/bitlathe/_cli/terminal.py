"""The user's side of `generate` and `chat`: stdin, Ctrl-C, and the line of speeds."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from bitlathe._chat.answers import Answer
from bitlathe._cli.output import note

_PROMPT = "> "


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_all(longest: int) -> str:
    """All of stdin without its last line ends, or enough to show that it is too long."""
    text = next(_piped(lambda stream: stream.read(2 * longest)), "")
    if not text.strip():
        raise ValueError("stdin is empty; give it the prompt")
    return text if len(text) > longest else text.rstrip("\n")


def messages(longest: int, clear: Callable[[], None]) -> Iterator[str]:
    """The lines that are not blank. /clear and /exit are commands only if they are typed."""
    lines = _typed(clear) if is_interactive() else _piped(lambda stream: _line(stream, longest))
    return (line.rstrip("\n") for line in lines if line.strip())


def _piped(read: Callable[[TextIO], str]) -> Iterator[str]:
    from bitlathe._data.encodings import decode

    return iter(()) if sys.stdin is None else decode(sys.stdin.buffer, "stdin", note, read)


def _line(stream: TextIO, longest: int) -> str:
    """Of a line that is too long, only enough to show that."""
    line = rest = stream.readline(longest + 2)
    while rest and not rest.endswith("\n"):
        rest = stream.readline(longest)
    return line


def _typed(clear: Callable[[], None]) -> Iterator[str]:
    with suppress(ImportError):  # on Windows, the console does the editing
        import readline  # noqa: F401

    note("Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.")
    while True:
        try:
            if not sys.stdout.isatty():
                print(_PROMPT, end="", file=sys.stderr, flush=True)
            line = input(_PROMPT if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            note("")
            continue
        except EOFError:
            note("")
            return
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            clear()
        else:
            yield line


@contextmanager
def noting_interrupts() -> Iterator[Callable[[], bool]]:
    """At a terminal, Ctrl-C only sets a flag: an exception within a step would spoil the cache."""
    if not is_interactive():
        yield lambda: False
        return
    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield lambda: bool(received)
    finally:
        signal.signal(signal.SIGINT, previous)


def speeds(answer: Answer) -> str:
    read, count = len(answer.request.prompt) - answer.cached_tokens, len(answer.tokens)
    cached = f" after {answer.cached_tokens} cached" if answer.cached_tokens else ""
    rate = read / (answer.first_token_time - answer.started)
    text = f"prompt: {read} tokens{cached}, {rate:.1f} tokens/s; answer: {count} token"
    if count < 2:
        return text
    return (
        f"{text}s, {(count - 1) / (answer.last_token_time - answer.first_token_time):.1f} tokens/s"
    )
