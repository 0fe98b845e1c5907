"""A folder that holds a model's files. `hub.Repository` is one on the Hugging Face Hub."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bitlathe._checkpoint.files import OpenFile

Source = str | os.PathLike[str]


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        self.revision: str | None = None
        """On the Hub; None for a folder on disk."""
        self.before_download: Callable[[], object] = lambda: None
        """It may refuse the weights."""
        self._opened: weakref.WeakSet[OpenFile] = weakref.WeakSet()

    @property
    def files(self) -> list[str]:
        """Its files, and those one folder down, where split models and modules are kept."""
        paths = (*self.path.glob("*"), *self.path.glob("[!.]*/*"))
        return sorted(path.relative_to(self.path).as_posix() for path in paths)

    def present(self, names: Iterable[str]) -> list[str]:
        """Those of the files that exist. Nothing is downloaded."""
        return self.on_disk(names)

    def on_disk(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self.path / name)]

    def fetch(self, names: Iterable[str]) -> list[str]:
        """Those of some small files that exist. They are under `path` afterwards."""
        return self.on_disk(names)

    def download(self, names: Sequence[str]) -> None:
        """Brings files of weights under `path`."""

    def size(self, name: str) -> int | None:
        path = self.path / name
        return path.stat().st_size if path.is_file() else None

    def open(self, name: str) -> OpenFile:
        self._opened.add(file := OpenFile(self.path / name))
        return file

    def close(self) -> None:
        """Closes the files that it has opened."""
        for file in list(self._opened):
            file.close()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds to a `CheckpointError` why a file could not be had."""
        yield
