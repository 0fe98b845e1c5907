"""Tensors that are about to be written, and are read only then."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """Tensors that go in the same file, such as those of one weight."""

    nbytes: int
    read: Callable[[], dict[str, Tensor]]

    @classmethod
    def of(cls, read: Callable[[], dict[str, Tensor]]) -> Piece:
        """Reads them once and drops them, so that a refusal comes before anything is written."""
        return cls(sum(tensor.nbytes for tensor in read().values()), read)


def plain_tensors(pieces: Iterable[Piece]) -> dict[str, Tensor]:
    """Contiguous tensors on the CPU, none of which shares memory with another."""
    tensors, seen = {}, set()
    for name, tensor in (item for piece in pieces for item in piece.read().items()):
        values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = values.untyped_storage().data_ptr()
        tensors[name] = values.clone() if address in seen else values
        seen.add(address)
    return tensors
