"""The `bitlathe` command. Results go to stdout; progress, figures and errors go to stderr."""

import sys

import typer

from bitlathe._cli.bench import bench
from bitlathe._cli.doctor import doctor
from bitlathe._cli.eval import evaluate
from bitlathe._cli.generate import generate
from bitlathe._cli.quantize import quantize
from bitlathe_core.errors import BitlatheError

app = typer.Typer(
    help="Run PyTorch models with 1- to 8-bit weights.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (generate, quantize, bench, doctor):
    app.command()(_command)
app.command("eval")(evaluate)


def main() -> None:
    try:
        app(prog_name="bitlathe")
    except (ValueError, TypeError, OSError, ImportError, BitlatheError) as error:
        print(f"bitlathe: {error}", file=sys.stderr)
        sys.exit(1)
