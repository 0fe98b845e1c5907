"""`bitlathe quantize`"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bitlathe._cli.options import (
    AVERAGE_BITS,
    BITS,
    CALIBRATION_TOKENS,
    FILENAME,
    GROUP_SIZE,
    HEAD_BITS,
    MODEL,
    REVISION,
    SCALE_BITS,
    given_settings,
)


def quantize(
    model: MODEL,
    out: Annotated[Path, Argument(help="The folder to write, or a file named *.gguf.")],
    bits: BITS = None,
    group_size: GROUP_SIZE = None,
    average_bits: AVERAGE_BITS = None,
    head_bits: HEAD_BITS = None,
    scale_bits: SCALE_BITS = None,
    format: Annotated[
        str | None, Option(help="gguf, mlx or compressed-tensors.  [default: bitlathe's own]")
    ] = None,
    gguf_type: Annotated[
        str | None, Option(help="Such as Q4_0, IQ4_XS or Q5_K_M.  [default: Q4_K_M, or by --bits]")
    ] = None,
    calibration: Annotated[
        str | None,
        Option(help="self, none, or a file of text or JSON Lines.  [default: self, if it can]"),
    ] = None,
    calibration_tokens: CALIBRATION_TOKENS = 8192,
    skip: Annotated[
        list[str] | None, Option(help="A module name or glob pattern to keep in float; repeatable.")
    ] = None,
    per_layer: Annotated[
        list[str] | None, Option(help="PATTERN=BITS, such as '*.down_proj=6'; repeatable.")
    ] = None,
    adapter: Annotated[
        str | None, Option(help="A PEFT adapter to merge first: a folder, or a name on the Hub.")
    ] = None,
    device: Annotated[str, Option(help="Where to work; it must hold the float model.")] = "cpu",
    filename: FILENAME = None,
    revision: REVISION = None,
) -> None:
    """Quantize a model, or convert another tool's, and write it with its tokenizer."""
    from bitlathe._cli import calibrating
    from bitlathe._cli.devices import real_device
    from bitlathe._cli.loading import load_float, load_quantized
    from bitlathe._cli.output import note, working
    from bitlathe._models import converting
    from bitlathe._models.calibrating import read_calibration
    from bitlathe._models.sources import ModelSource
    from bitlathe._quantizer.sampling import is_causal

    calibrating.check_budget("quantize", bits, average_bits)
    where = real_device("quantize", device)
    widths = _widths(per_layer)
    asked = given_settings(
        group_size,
        bits=bits,
        head_bits=head_bits,
        scale_bits=scale_bits,
        skip=skip,
        per_layer=widths,
    )
    target = out.expanduser()
    format = converting.format_of(target, format, gguf_type)
    converting.check_destination(target, format)
    files = {"revision": revision, "filename": filename, "adapter": adapter}
    source = ModelSource("quantize", model, asked, False, **files)
    converting.check_keeps_source(source, target)
    if format is not None and source.is_quantized and (gguf_type or adapter):
        raise ValueError(
            f"quantize: {model} is already quantized, and keeps its codes; leave out "
            f"{'--gguf-type' if gguf_type else '--adapter'}, or name the float model"
        )
    if format is not None and not source.is_quantized:  # it is rounded onto the format's grid
        asked |= given_settings(None, format=format, gguf_type=gguf_type)
        source = ModelSource("quantize", model, asked, False, **files)
    if format is not None:
        converting.check_exportable(source, format)
    source.check_is_float_for("quantize", calibration, average_bits)
    if calibration is None:
        calibration = "none"
        if not source.is_quantized and is_causal(source.kind, source.config):
            calibration = "self"
        elif not source.is_quantized:
            note(f"a {source.kind.__name__} cannot write its own text, so it is not calibrated")
    inputs = read_calibration(source, calibration, calibration_tokens, note)
    if inputs is None and average_bits is None and adapter is None:
        network = load_quantized(source, where, None, keeps=False)
    else:
        network = converting.merged(load_float(source, where, None), source)
        if asked or not source.is_quantized:
            calibrating.quantize_loaded(
                network, source, inputs, average_bits, is_as_stored=adapter is None
            )
    if source.is_quantized and not (asked or format) and (floats := source.float_layers(network)):
        note(f"{floats} layers stay in float; to pack them, quantize {out} with --bits")
    with working("Writing"), _ending_cleanly():
        converting.write(network, source, target, format)
    note(f"wrote {out}")


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    """SIGTERM would otherwise leave the unfinished files on the disk."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _widths(entries: list[str] | None) -> dict[str, int] | None:
    widths = {}
    for entry in entries or ():
        pattern, _, bits = entry.rpartition("=")
        if not (pattern and bits.isdecimal()):
            raise ValueError(f"--per-layer must be PATTERN=BITS, as in '*.mlp=6', got {entry!r}")
        widths[pattern] = int(bits)
    return widths or None
