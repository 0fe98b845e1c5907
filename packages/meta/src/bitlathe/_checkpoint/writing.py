"""Writing safetensors files, with only one file's tensors in memory at a time."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from bitlathe._base.progress import track
from bitlathe._checkpoint.files import CONFIG, INDEX, WEIGHTS, write_json


class Piece(NamedTuple):
    """Tensors that go in the same file, such as those of one weight."""

    nbytes: int
    read: Callable[[], dict[str, Tensor]]

    @classmethod
    def of(cls, read: Callable[[], dict[str, Tensor]]) -> Piece:
        """Reads them once and drops them, so that a refusal comes before anything is written."""
        return cls(sum(tensor.nbytes for tensor in read().values()), read)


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


def plain_tensors(pieces: Iterable[Piece]) -> dict[str, Tensor]:
    """Contiguous tensors on the CPU, none of which shares memory with another."""
    tensors, seen = {}, set()
    for name, tensor in (item for piece in pieces for item in piece.read().items()):
        values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = values.untyped_storage().data_ptr()
        tensors[name] = values.clone() if address in seen else values
        seen.add(address)
    return tensors
