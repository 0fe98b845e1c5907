"""`bitlathe doctor`"""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show versions, each backend's state, the libraries found, and how to fix what is broken."""
    from bitlathe._cli.output import write
    from bitlathe._doctor import examine, render

    with redirect_stdout(sys.stderr):  # a backend that prints must not spoil the JSON
        report = examine()
    text = json.dumps(report, indent=2) if as_json else render(report)
    write(text + "\n", "backslashreplace")  # a path may hold what the terminal cannot
