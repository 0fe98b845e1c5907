"""The `bitlathe` command. Results go to stdout; progress, figures and errors go to stderr."""

import sys
from typing import Annotated

import typer

from bitlathe._base.version import VERSION
from bitlathe._cli.bench import bench
from bitlathe._cli.chat import chat
from bitlathe._cli.doctor import doctor
from bitlathe._cli.eval import evaluate
from bitlathe._cli.generate import generate
from bitlathe._cli.output import in_lines, listening
from bitlathe._cli.quantize import quantize
from bitlathe._cli.serve import serve
from bitlathe._cli.show import show
from bitlathe._cli.verify import verify
from bitlathe_core.errors import BitlatheError

app = typer.Typer(
    help="Run PyTorch models with 1- to 8-bit weights.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (generate, chat, serve, show, quantize, bench, doctor, verify):
    app.command()(_command)
app.command("eval")(evaluate)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bitlathe {VERSION or 'unknown'}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        with listening(in_lines()):
            app(prog_name="bitlathe")
    except (ValueError, TypeError, OSError, ImportError, MemoryError, BitlatheError) as error:
        print(f"bitlathe: {error}", file=sys.stderr)
        sys.exit(1)
