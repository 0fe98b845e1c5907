"""The user's side of `generate` and `chat`: stdin, the answer, Ctrl-C, and the line of speeds."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from bitlathe._chat.answers import Piece
from bitlathe._chat.generation import Generation
from bitlathe._cli.output import note, printable, write


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_all(longest: int) -> str:
    """All of stdin without its last line ends, or enough to show that it is too long."""
    text = next(_piped(lambda stream: stream.read(2 * longest)), "")
    if not text.strip():
        raise ValueError("stdin is empty; give it the prompt")
    return text if len(text) > longest else text.rstrip("\n")


def messages(longest: int, clear: Callable[[], None]) -> Iterator[str]:
    """Those that are not blank. /clear and the like are commands only if they are typed."""
    if is_interactive():
        from bitlathe._cli.editor import typed_messages

        texts = typed_messages(clear)
    else:
        texts = _piped(lambda stream: _line(stream, longest))
    return (text.rstrip("\n") for text in texts if text.strip())


def _piped(read: Callable[[TextIO], str]) -> Iterator[str]:
    from bitlathe._data.encodings import decode

    return iter(()) if sys.stdin is None else decode(sys.stdin.buffer, "stdin", note, read)


def _line(stream: TextIO, longest: int) -> str:
    """Of a line that is too long, only enough to show that."""
    line = rest = stream.readline(longest + 2)
    while rest and not rest.endswith("\n"):
        rest = stream.readline(longest)
    return line


def show(pieces: Iterable[Piece]) -> None:
    """As Markdown, if someone is chatting at a terminal."""
    if not (is_interactive() and sys.stdout.isatty()):
        return show_plainly(pieces)
    from bitlathe._cli.markdown import show_as_markdown

    show_as_markdown(pieces)


def show_plainly(pieces: Iterable[Piece]) -> None:
    """The text on stdout, as it is. Reasoning is no part of the result, so it goes to stderr."""
    is_terminal, is_thinking = sys.stdout.isatty(), False
    for piece in pieces:
        if piece.reasoning:
            print(printable(piece.reasoning), end="", file=sys.stderr, flush=True)
        elif is_thinking:
            note("\n")
        is_thinking = bool(piece.reasoning)
        write(printable(piece.text) if is_terminal else piece.text)
    if is_thinking:
        note("")
    write("\n")


@contextmanager
def noting_interrupts() -> Iterator[Callable[[], bool]]:
    """At a terminal, Ctrl-C only sets a flag: an exception within a step would spoil the cache."""
    if not is_interactive():
        yield lambda: False
        return
    from bitlathe._cli.editor import drop_typed_ahead, typing_ahead

    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        with typing_ahead():
            yield lambda: bool(received)
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            drop_typed_ahead()


def cut_off(generation: Generation) -> str:
    plan = generation.plan
    is_asked = plan.max_tokens == plan.options.max_tokens
    return (
        f"the answer was cut off by {'--max-new-tokens' if is_asked else 'the end of the context'}"
    )


def speeds(generation: Generation) -> str:
    answer, sequence = generation.answer, generation.sequence
    read, count = answer.prompt_tokens - answer.cached_tokens, len(answer.tokens)
    cached = f" after {answer.cached_tokens} cached" if answer.cached_tokens else ""
    rate = read / (sequence.first_token_time - sequence.started)
    text = f"prompt: {read} tokens{cached}, {rate:.1f} tokens/s; answer: {count} token"
    if count > 1:
        seconds = sequence.last_token_time - sequence.first_token_time
        text += f"s, {(len(sequence.tokens) - 1) / seconds:.1f} tokens/s"
    if sequence.drafted_tokens:
        text += f"; {sequence.accepted_tokens} of {sequence.drafted_tokens} drafted tokens accepted"
    return text
