"""`bitlathe quantize`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bitlathe._cli.options import BITS, FILENAME, GROUP_SIZE, MODEL, REVISION, group_size_from


def quantize(
    model: MODEL,
    out: Annotated[Path, Argument(help="The folder to write.")],
    bits: BITS = None,
    group_size: GROUP_SIZE = None,
    head_bits: Annotated[
        int | None, Option(help="For the embeddings and output head.  [default: at least 6]")
    ] = None,
    skip: Annotated[
        list[str] | None, Option(help="A module name or glob pattern to keep in float; repeatable.")
    ] = None,
    per_layer: Annotated[
        list[str] | None, Option(help="PATTERN=BITS, such as '*.down_proj=6'; repeatable.")
    ] = None,
    filename: FILENAME = None,
    revision: REVISION = None,
) -> None:
    """Quantize a model, or convert another tool's, and write it with its tokenizer to a folder."""
    import torch

    from bitlathe._checkpoint import save
    from bitlathe._cli.sources import ModelSource, note, working

    given = {"bits": bits, "head_bits": head_bits, "skip": skip, "per_layer": _widths(per_layer)}
    asked: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    _check_destination(out)
    asked |= group_size_from(group_size)
    source = ModelSource("quantize", model, asked, revision=revision, filename=filename)
    network = source.load(torch.device("cpu"), None)
    with working("Writing"):
        save(network, out)
    note(f"wrote {out}")


def _widths(entries: list[str] | None) -> dict[str, int] | None:
    widths = {}
    for entry in entries or ():
        pattern, _, bits = entry.rpartition("=")
        if not (pattern and bits.isdecimal()):
            raise ValueError(f"--per-layer must be PATTERN=BITS, as in '*.mlp=6', got {entry!r}")
        widths[pattern] = int(bits)
    return widths or None


def _check_destination(out: Path) -> None:
    from bitlathe._checkpoint.folder import CONFIG, METHOD, quant_method, read_json

    out = out.expanduser()
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"quantize: {out} is a file; name a folder to write")
    if (out / CONFIG).exists():
        is_replaceable = quant_method(read_json(out / CONFIG)) == METHOD
    else:
        is_replaceable = not any(out.glob("model*.safetensors"))
    if not is_replaceable:
        raise FileExistsError(
            f"quantize: {out} holds a model that bitlathe did not write, which would be lost; "
            "name another folder"
        )
