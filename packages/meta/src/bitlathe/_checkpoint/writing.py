"""Writing safetensors files, with only one file's tensors in memory at a time."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from bitlathe._base.progress import track
from bitlathe._checkpoint.files import CONFIG, INDEX, WEIGHTS, write_json
from bitlathe._checkpoint.pieces import Piece, plain_tensors


def write_shards(pieces: Iterable[Piece], folder: Path, limit: int, framework: str = "pt") -> None:
    """The folder already has its config."""
    shards: list[list[Piece]] = [[]]
    filled = total = 0
    for piece in pieces:
        if shards[-1] and filled + piece.nbytes > limit:
            shards.append([])
            filled = 0
        shards[-1].append(piece)
        filled, total = filled + piece.nbytes, total + piece.nbytes
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(track("Writing", shards), 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else WEIGHTS
        tensors = plain_tensors(shard)
        try:
            save_file(tensors, folder / name, metadata={"format": framework})
        except SafetensorError as error:
            message = f"save: could not write the weights in {folder.parent}: {error}"
            raise OSError(message) from error
        shutil.copymode(folder / CONFIG, folder / name)  # safetensors ignores the umask
        weight_map |= dict.fromkeys(tensors, name)
        del tensors
    if shards[1:]:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
