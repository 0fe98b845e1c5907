"""`bitlathe show`"""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from bitlathe._cli.options import BITS, DEVICE, FILENAME, MODEL, REVISION

if TYPE_CHECKING:
    from bitlathe._models.summary import Summary


def show(
    model: MODEL,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    bits: BITS = None,
    device: DEVICE = None,
    filename: FILENAME = None,
    revision: REVISION = None,
) -> None:
    """Describe a model, and say whether it fits here, without downloading it."""
    from bitlathe._base.arguments import check_bits
    from bitlathe._base.extras import require_transformers
    from bitlathe._base.memory import size_text
    from bitlathe._checkpoint.names import find
    from bitlathe._cli.devices import real_device
    from bitlathe._cli.output import write
    from bitlathe._formats.selection import SeveralModelsError
    from bitlathe._models.summary import files_of, summarize

    check_bits("show", 4 if bits is None else bits, "--bits")
    require_transformers()
    where, found = real_device("show", device), find(model, revision, filename)
    files = files_of(found)
    try:
        summary = summarize(found, where, bits)
    except SeveralModelsError:
        if not files:
            raise
        smallest = min(files, key=files.__getitem__)
        summary = summarize(found._replace(filename=smallest, tag=None), where, bits)
    if as_json:
        print(json.dumps(vars(summary) | {"files": files}))
        return
    rows = _rows(summary)
    for index, name in enumerate(sorted(files, key=files.__getitem__) if len(files) > 1 else ()):
        rows.append(("" if index else "files", f"{size_text(files[name]):>8}  {name}"))
    for label, value in rows:  # a file's words must not steer the terminal
        write("".join(filter(str.isprintable, f"{label:<13}{value}")) + "\n")


def _rows(it: "Summary") -> list[tuple[str, str]]:
    from bitlathe._base.memory import size_text

    def said(answer: bool) -> str:
        return "yes" if answer else "no"

    shares = (f"{name} ({share:.0%})" for name, share in it.types.items() if share >= 0.005)
    types = ", ".join(shares) if len(it.types) > 1 else "".join(it.types)
    once = f", once quantized to {it.quantized_on_load} bits" if it.quantized_on_load else ""
    fits = "once memory is freed" if it.fits and it.memory_bytes > it.free_bytes else said(it.fits)
    rows = [
        ("family", f"{it.family} ({it.model_class})" if it.family else it.model_class),
        ("parameters", f"{it.parameters:,}"),
        ("file", f"{it.file} ({it.format}, {size_text(it.file_bytes)} in all)"),
        ("weights", f"{types}; {it.bits_per_weight:.2f} bits each"),
        ("memory", f"{size_text(it.memory_bytes)}{once}"),
        ("fits here", f"{fits} ({size_text(it.free_bytes)} free on {it.device})"),
    ]
    if it.context:
        rows.append(("context", f"{it.context:,} tokens"))
    if it.cache_bytes_per_token is None:
        return rows
    taught = "yes" if it.tools else "through its system prompt" if it.chat else "no"
    return [
        *rows,
        ("KV cache", f"{size_text(it.cache_bytes_per_token)} for each token"),
        ("native step", said(it.native_step)),
        ("drafter", said(it.drafter)),
        ("chat", said(it.chat)),
        ("tools", taught),
        ("reasoning", said(it.reasoning)),
    ]
