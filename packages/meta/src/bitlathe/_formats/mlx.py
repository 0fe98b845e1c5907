"""MLX's affine weights, as mlx-lm writes them. They are our stored format under other names.

weight          [N, K * bits / 32]  each row is a bit stream; experts add a leading dimension
scales, biases  [N, groups]
"""

from __future__ import annotations

from collections.abc import Iterator

from bitlathe._formats.affine import as_stream, narrow
from bitlathe._formats.entry import Entry, Kind, Packed, fuse_gate_and_up
from bitlathe._formats.settings import Settings
from bitlathe._formats.tensors import FLOATS, Tensors
from bitlathe_core.format import StoredWeight

_WIDTHS = range(1, 9)
# mlx-lm stores these models' norms with 1 added, under the same names and shapes.
_ALTERED = ("qwen3_next", "qwen3_5", "step3p5")


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    own = settings.sections()
    for section in (settings, *own.values()):  # the other modes' tensors have fitting shapes
        section.word("mode", among=["affine"], default="affine")
    usual = Kind(settings.bits("bits", among=_WIDTHS), settings.integer("group_size"))
    for layer in tensors.layers(".scales"):
        section = own.get(layer, settings)
        size = section.integer("group_size", default=usual.group_size)
        if size % 16:
            section.refuse("group_size", size, "multiples of 16")
        bits = section.bits("bits", among=_WIDTHS, default=usual.bits)
        yield f"{layer}.weight", _weight(tensors, layer, bits, size)


def restore(config: Settings, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Undoes mlx-lm's own arrangement of a model, which affects float tensors too."""
    if str(family := config.get("model_type")).startswith(_ALTERED):
        config.refuse("model_type", family, "models whose tensors mlx-lm leaves as they were")
    if config.get("rope_traditional"):
        config.refuse("rope_traditional", True, "false")
    gate, up, down = (f".switch_mlp.{part}_proj.weight" for part in ("gate", "up", "down"))
    fuse_gate_and_up(entries, gate, up, ".experts.gate_up_proj")
    return {name.replace(down, ".experts.down_proj"): entry for name, entry in entries.items()}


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
