"""`chat` at a terminal. The start of each answer shows which conversation the model was given."""

import io
import os
import re
import sys
from functools import partial

import pytest
from rich.console import Console
from text import chat_model
from text.chat_model import greedy, prompt_of, user

from bitlathe._chat.answers import Piece
from bitlathe._cli import markdown

LINES = [f"line {number}" for number in range(200)]


@pytest.mark.skipif(os.name != "posix", reason="pexpect needs a pseudo-terminal")
def test_typing_pasting_and_interrupting(tmp_path):
    import pexpect

    model = chat_model.save(tmp_path, context=100_000)
    arguments = ["-m", "bitlathe", "chat", str(tmp_path), "--exact", "--max-new-tokens=90000"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(sys.executable, arguments, 120, env=environment, encoding="utf-8") as chat:

        def enter(keys):
            """It returns once the prompt has taken them."""
            chat.expect_exact("\x1b[J")  # the prompt is being drawn
            chat.send(keys)
            chat.send("\r")
            chat.expect_exact("\x1b[?2004l")

        def ask(keys, ahead=""):
            enter(keys)
            chat.expect("[a-z]{12}")
            start = chat.match[0]
            chat.send(ahead)
            chat.sendintr()
            chat.expect("stopped")
            return start

        def expected(text):
            return greedy(model, prompt_of(user(text)), 12)

        chat.delaybeforesend = 0.3  # an Enter right behind other keys is part of a paste
        chat.expect("Ctrl-D leaves")
        assert ask("you\x01Hi ") == expected("Hi you")  # Ctrl-A goes to the start of the line
        # The interrupted answer is part of the conversation, and what was typed ahead is not.
        assert ask("Hi you", ahead="/exit\r") != expected("Hi you")
        for keys, text in [
            ("\x1b[A\x1b[A", "Hi you"),  # up, twice
            ("one\x1b\rtwo", "one\ntwo"),  # Alt-Enter
            ("\x1b[200~" + "\r".join(LINES) + "\r\x1b[201~", "\n".join(LINES)),
            ("\r".join(LINES[:3]), "\n".join(LINES[:3])),  # a paste that is not marked as one
            ("/etc/hosts", "/etc/hosts"),
        ]:
            enter("/clear")
            assert ask(keys) == expected(text)
        for command, reply in [
            ("/nothing", "there is no command /nothing"),
            ("/help", "Alt-Enter"),
        ]:
            enter(command)
            chat.expect_exact(reply)
        chat.expect_exact("\x1b[J")
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0


def shown(monkeypatch, pieces, **options):
    file = io.StringIO()
    monkeypatch.setattr(markdown, "Console", partial(Console, file=file, width=40, **options))
    monkeypatch.setattr(markdown, "_SECONDS_BETWEEN_DRAWS", 0)
    markdown.show_as_markdown(pieces)
    return file.getvalue()


TEXT = "# Title\n\nA **bold** List<int>\nand a line.\n\n```python\nx = 1\n\ny = 2\n```\n[1]: a note"


@pytest.mark.parametrize("pieces", [[TEXT], TEXT], ids=["whole", "by letter"])
def test_markdown_loses_no_text(monkeypatch, pieces):
    lines = shown(monkeypatch, map(Piece, pieces)).splitlines()
    expected = ["Title", "A bold List<int>", "and a line.", "x = 1", "y = 2", "[1]: a note"]
    assert [line.strip() for line in lines if line.strip()] == expected


def test_code_is_coloured_reasoning_is_dim_and_neither_commands_the_terminal(monkeypatch):
    pieces = [Piece(reasoning="Hm\x1b]0;a\x07"), Piece("\x1b]52;a\x07\n```python\nimport a\n```")]
    found = shown(monkeypatch, pieces, force_terminal=True, color_system="standard", no_color=False)
    assert "\x1b[2mHm" in found
    assert re.search(r"\x1b\[[39]\dmimport", found)
    assert not re.search("\x1b]|\x07", found)
