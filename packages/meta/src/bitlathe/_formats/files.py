"""Which files of a folder or a Hub repository hold a model, and fetching only those."""

from __future__ import annotations

import functools
import glob
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from bitlathe._checkpoint.folder import WEIGHTS, Source, find_folder, weight_files
from bitlathe_core.errors import CheckpointError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Place:
    """A folder on disk, or the local copy of a repository as it fills."""

    def __init__(self, source: Source, revision: str | None, first: Iterable[str]) -> None:
        self.source, self.revision = source, revision
        self.folder = find_folder(source, list(first), revision, quiet=True)
        self.is_local = self.folder == Path(source).expanduser()

    @functools.cached_property
    def names(self) -> list[str]:
        """Its files, and those one folder down, where repositories keep split models."""
        if not self.is_local:
            from huggingface_hub import list_repo_files

            try:
                return sorted(list_repo_files(str(self.source), revision=self.revision))
            except Exception:  # offline, the files that were fetched before still serve
                pass
        paths = (*self.folder.glob("*"), *self.folder.glob("*/*.gguf"))
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def fetch(self, names: Collection[str], patterns: Iterable[str] = ()) -> list[Path]:
        wanted = [*map(glob.escape, names), *patterns]
        self.folder = find_folder(self.source, wanted, self.revision)
        return [self.folder / name for name in names]

    def fetch_model(self, name: str, patterns: Iterable[str] = ()) -> list[Path]:
        """The file that a user named, and any other parts of its model."""
        paths = self.fetch(parts_of(name), patterns)
        if not os.path.lexists(self.folder / name):
            models = sorted({parts_of(other)[0] for other in self.ggufs() + self.safetensors()})
            raise CheckpointError(
                f"{self.source} has no file {name}; it has {', '.join(models) or 'no model'}"
            )
        return paths

    def safetensors(self) -> list[str]:
        return [name for name in self.names if name.endswith(".safetensors") and "/" not in name]

    def ggufs(self) -> list[str]:
        """Less the vision projectors and importance matrices, which are no models."""
        found = [name for name in self.names if name.lower().endswith(".gguf")]
        return [name for name in found if not re.search(r"mmproj|imatrix\.gguf$", name.lower())]

    def only_model(self, names: Iterable[str]) -> list[str]:
        """The parts of the one model that the files make up."""
        models = sorted({tuple(parts_of(name)) for name in names})
        whole = [parts for parts in models if set(parts) <= set(self.names)] or models
        if len(whole) > 1:
            listed = ", ".join(parts[0] for parts in whole)
            raise CheckpointError(
                f"{self.source} holds several models; name one with filename= or --filename: "
                f"{listed}"
            )
        return list(whole[0])

    def weights(self) -> list[str]:
        """The safetensors files. An index counts only if it is true: many outlive their shards."""
        names = self.safetensors()
        indexed = [path.name for path in weight_files(self.folder)[0]]
        if WEIGHTS in names and not (self.folder / WEIGHTS).exists():  # it is yet to be fetched
            return [WEIGHTS]
        if set(indexed) <= set(names):
            return indexed
        if names:
            return self.only_model([name for name in names if name.startswith("model")] or names)
        if pickles := [name for name in self.names if name.endswith(_PICKLES)]:
            raise CheckpointError(
                f"{self.folder / pickles[0]} is a pickle, which could run code, and bitlathe "
                "never opens one; convert it to safetensors"
            )
        return indexed


def parts_of(name: str) -> list[str]:
    """All the files of the set that NAME-00001-of-00003.EXT belongs to, or the one file."""
    match = _PART.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def check_present(path: Path) -> None:
    """Raises for what stands in for a file that was never downloaded."""
    if not path.is_file():
        problem = "is a link to a file that is missing" if path.is_symlink() else "is missing"
        raise CheckpointError(f"{path} {problem}; fetch it again")
    try:
        with path.open("rb") as file:
            start = file.read(40)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    if not start:
        raise CheckpointError(f"{path} is cut off: it is empty; fetch it again")
    if b"version https://git-lfs" in start:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
