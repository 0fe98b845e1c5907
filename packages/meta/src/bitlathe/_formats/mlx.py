"""MLX's weights, as mlx-lm writes them. The affine ones are our stored format under other names.

weight          [N, K * bits / 32]  each row is a bit stream; experts add a leading dimension
scales, biases  [N, groups]         the other modes have a byte for a scale, and no biases
"""

from __future__ import annotations

from collections.abc import Iterator

from bitlathe._conversion.entry import Entry, Kind, Packed
from bitlathe._conversion.narrowing import narrow
from bitlathe._conversion.settings import Settings
from bitlathe._formats.affine import as_stream
from bitlathe._formats.small_floats import fp4, fp8
from bitlathe._formats.tensors import FLOATS, Tensors
from bitlathe_core.format import StoredWeight

_WIDTHS = range(1, 9)
_MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    own = settings.sections()
    usual = Kind(settings.bits("bits", among=_WIDTHS), settings.integer("group_size"))
    for layer in tensors.layers(".scales"):
        section = own.get(layer, settings)
        mode = section.word("mode", among=_MODES, default="affine")
        size = section.integer("group_size", default=usual.group_size)
        if size % 16:
            section.refuse("group_size", size, "multiples of 16")
        bits = section.bits("bits", among=_WIDTHS, default=usual.bits)
        if mode == "affine":
            yield f"{layer}.weight", _weight(tensors, layer, bits, size)
        else:
            yield f"{layer}.weight", _small_floats(tensors, layer, mode)


def _small_floats(tensors: Tensors, layer: str, mode: str) -> Entry:
    codes, scales = (
        tensors.take(f"{layer}.weight", ["U32"]),
        tensors.take(f"{layer}.scales", ["U8"]),
    )
    if mode != "mxfp8":
        return fp4(codes, scales, 32 if mode == "mxfp4" else 16)
    shape = (*codes.shape[:-1], *(4 * words for words in codes.shape[-1:]))
    return fp8(codes._replace(dtype="F8_E4M3", shape=shape), scales, (1, 32))


def _weight(tensors: Tensors, layer: str, bits: int, size: int) -> Entry:
    scales = tensors.take(f"{layer}.scales", FLOATS)
    if len(scales.shape) not in (2, 3):
        raise scales.contradiction("of two or three dimensions")
    *rows, groups = scales.shape
    biases = tensors.take(f"{layer}.biases", [scales.dtype], *scales.shape)
    codes = tensors.take(f"{layer}.weight", ["U32"], *rows, None)
    k = groups * size
    if codes.shape[-1] * 32 != k * bits:
        raise codes.contradiction(f"that of {groups} groups of {size} in the config's {bits} bits")

    def packed() -> Packed:
        factors = narrow(scales.read().float(), biases.read().float())
        return Packed(StoredWeight(as_stream(codes.read()), *factors))

    return Entry(codes.file, (*rows, k), packed, Kind(bits, size))
