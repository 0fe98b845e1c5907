"""Our own format, which docs/file-format.md describes."""

from __future__ import annotations

from collections.abc import Iterator

from bitlathe._checkpoint.description import declared_kind
from bitlathe._conversion.entry import Entry, Kind, Packed
from bitlathe._conversion.settings import Settings
from bitlathe._formats.tensors import DTYPES, Tensors
from bitlathe.nn._state import REQUIRED, SUFFIXES, Header
from bitlathe_core.errors import CheckpointError
from bitlathe_core.format import StoredWeight


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    names = {name for suffix in SUFFIXES for name in tensors.layers(suffix)}
    # A module may have a tensor of its own called `scales`, but then none has the module's name.
    for name in sorted(names & tensors.left.keys()):
        yield name, _weight(settings, tensors, name)


def _weight(settings: Settings, tensors: Tensors, name: str) -> Entry:
    parts = [tensors.take(name + suffix, DTYPES, empty=True) for suffix in REQUIRED]
    perm, stored = tensors.left.pop(f"{name}.perm", None), tensors.left.pop(name)
    try:
        header = Header.read(name, stored.read())
    except (ValueError, TypeError, CheckpointError) as error:
        raise CheckpointError(f"{stored.file}: {error}") from error
    kind = Kind(header.bits, header.group_size or None, header.encoding)
    if (declared := declared_kind(settings.values, name)) not in (None, kind[:2]):
        raise CheckpointError(
            f"{stored.file}: {name} has bits and group_size {kind[:2]}, but "
            f"{settings.file.name} says {declared}"
        )

    def packed(rows: range | None = None) -> Packed:
        weight = StoredWeight(*(part.read(rows, scratch=True) for part in parts))
        return Packed(weight, perm and perm.read())

    return Entry(stored.file, header.shape, packed, kind, header=header)
