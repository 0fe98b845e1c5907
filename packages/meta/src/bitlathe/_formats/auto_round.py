"""auto-round's own format, which is GPTQ or AWQ under another name."""

from __future__ import annotations

from collections.abc import Iterator

from bitlathe._conversion.entry import Entry
from bitlathe._conversion.settings import Settings
from bitlathe._formats import awq, gptq
from bitlathe._formats.tensors import Tensors

_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    **dict.fromkeys(("auto", "auto_round:gptq", "auto_round:auto_gptq"), "gptq"),
    **dict.fromkeys(("auto_round:awq", "auto_round:auto_awq"), "gemm"),
}


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    settings.word("data_type", among=["int"], default="int")
    if rotation := settings.get("rotation_config", "hadamard_config", "transform_config"):
        settings.refuse("rotation_config", rotation, "weights that need none")
    packing = _PACKINGS[settings.word("packing_format", among=_PACKINGS, default=_usual(settings))]
    renamed = Settings(settings.file, {**settings.values, "checkpoint_format": packing})
    return (awq.read if packing == "gemm" else gptq.read)(renamed, tensors)


def _usual(settings: Settings) -> str:
    """Early releases gave the packing as the backend."""
    backend = str(settings.get("backend"))
    if "awq" in backend:
        return "auto_round:awq"
    return "auto_round" if backend.startswith("auto_round") and "gptq" not in backend else "auto"
