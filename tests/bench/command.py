"""Runs `bitlathe bench` in this process."""

import json

import typer
from typer.testing import CliRunner

from bitlathe._cli.bench import bench

QUICK = ("--seconds", "0", "--working-set", "1")

_app = typer.Typer()
_app.command()(bench)


def run(*arguments):
    result = CliRunner().invoke(_app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def race(*arguments):
    return json.loads(run("--json", *QUICK, *arguments))


def peers_of(cell):
    return {f"{peer['family']} {peer['kernel']}" for peer in cell["peers"]}
