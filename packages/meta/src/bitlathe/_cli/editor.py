"""Typing the messages of `chat`."""

from __future__ import annotations

import re
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app_session
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output

from bitlathe._cli.output import note

_HELP = """\
/clear         starts a new conversation
/exit, Ctrl-D  leaves
/help          shows this
Alt-Enter      starts a new line; a paste is one message too
Ctrl-C         stops the answer, or clears what was typed"""
_COMMAND = re.compile(r"(/[\w?]+)(?: [^\n]*)?")
"""A path such as /etc/hosts is no command."""


def typed_messages(clear: Callable[[], None]) -> Iterator[str]:
    keys = KeyBindings()
    keys.add("enter")(_enter)
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        input_processors=[TabsProcessor(4, " ", " ")],
        output=create_output(always_prefer_tty=True),
    )
    note("Ctrl-C stops an answer, /help lists the commands, and /exit or Ctrl-D leaves.")
    while True:
        try:
            text = session.prompt()
        except KeyboardInterrupt:
            drop_typed_ahead()
            continue
        except EOFError:
            return
        found = _COMMAND.fullmatch(text.rstrip())
        if not found:
            yield text
        elif found[1] in ("/exit", "/bye", "/quit"):
            return
        elif found[1] == "/clear":
            clear()
        elif found[1] in ("/help", "/?"):
            note(_HELP)
        else:
            note(f"there is no command {found[1]}; see /help, or put a space first to send it")


def _enter(event: KeyPressEvent) -> None:
    """Some terminals do not mark a paste. Then an Enter with more keys behind it is part of one."""
    has_more = any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue)
    if has_more or (sys.platform != "win32" and _has_keys_waiting(event)):
        event.current_buffer.newline(copy_margin=False)
    else:
        event.current_buffer.validate_and_handle()


def _has_keys_waiting(event: KeyPressEvent) -> bool:
    if not select.select([sys.stdin], [], [], 0.02)[0]:
        return False
    presses = event.app.input.read_keys()
    event.key_processor.feed_multiple(presses)
    return any(press.key != Keys.CPRResponse for press in presses)


@contextmanager
def typing_ahead() -> Iterator[None]:
    """During an answer, keys wait unseen and unchanged, and a paste is still marked as one."""
    if sys.platform == "win32":
        yield
        return
    import termios
    import tty

    output, before = create_output(always_prefer_tty=True), termios.tcgetattr(sys.stdin)
    during = list(before)
    during[tty.IFLAG] &= ~termios.ICRNL
    during[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
    termios.tcsetattr(sys.stdin, termios.TCSANOW, during)
    output.enable_bracketed_paste()
    output.flush()
    try:
        yield
    finally:
        output.disable_bracketed_paste()
        output.flush()
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def drop_typed_ahead() -> None:
    keyboard = get_app_session().input
    clear_typeahead(keyboard)
    with keyboard.raw_mode():
        while keyboard.read_keys():
            pass
