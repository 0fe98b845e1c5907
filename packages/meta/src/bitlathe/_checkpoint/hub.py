"""Repositories on the Hugging Face Hub, and their copies in its cache."""

from __future__ import annotations

import functools
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from bitlathe._base import progress
from bitlathe._base.memory import size_text
from bitlathe._checkpoint.files import CONFIG, OpenFile
from bitlathe._checkpoint.location import Folder
from bitlathe_core.errors import CheckpointError

_REFUSALS = (401, 403, 408, 429)
_READ_AHEAD = 1 << 20


class Repository(Folder):
    """The cache's copy of one commit. Files come one by one: some mirrors cannot list a commit.

    When the Hub cannot be reached or refuses, the cache serves at once, with no second try.
    """

    def __init__(self, name: str, revision: str | None, subfolder: str = "") -> None:
        cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        reference = cache / "refs" / (revision or "main")
        commit = reference.read_text().strip() if reference.is_file() else reference.name
        super().__init__(cache / "snapshots" / commit / subfolder)
        self._id, self._prefix = name, subfolder and f"{subfolder}/"
        self.name, self.revision = f"{name}/{subfolder}".rstrip("/"), revision or "main"
        self._listing: list[str] | None = None
        self._sizes: dict[str, int | None] = {}
        self._failure: Exception | None = None
        """Why the Hub is no longer asked."""
        try:
            info = hub.model_info(
                name, revision=revision, timeout=constants.DEFAULT_REQUEST_TIMEOUT
            )
        except Exception as error:  # the Hub's client raises its own errors and its HTTP library's
            # A mirror that lists nothing may still serve files by name.
            if _is_refusal(error):
                self._failure = error
            if not self.fetch([CONFIG, "adapter_config.json"]) and not self.path.is_dir():
                raise self._unreachable(error) from error
            return
        if names := [file.rfilename for file in info.siblings or ()]:
            own = (it.removeprefix(self._prefix) for it in names if it.startswith(self._prefix))
            self._listing = sorted(own)
            if not self._listing:
                raise CheckpointError(f"{name} has no file or folder {subfolder}")
        if info.sha == commit:  # then no request is made for a file that is in the cache
            self.revision = commit

    @property
    def files(self) -> list[str]:
        return super().files if self._listing is None else self._listing

    def on_disk(self, names: Iterable[str]) -> list[str]:
        is_current = self._failure or self.path.parts[-1 - self._prefix.count("/")] == self.revision
        return super().on_disk(names) if is_current else []

    def present(self, names: Iterable[str]) -> list[str]:
        if self._listing is None:
            return [name for name in names if self.size(name) is not None]
        return [name for name in names if name in self._listing]

    def fetch(self, names: Iterable[str]) -> list[str]:
        return self._fetch(names, functools.partial(tqdm, disable=True))

    def download(self, names: Sequence[str]) -> None:
        missing = [name for name in self.present(names) if not self.on_disk([name])]
        if missing and self._failure is None:
            self.before_download()
            self._check_disk(missing)
            is_piped = progress.listener.get() and not sys.stderr.isatty()
            self._fetch(missing, _Reported if is_piped else None)

    def size(self, name: str) -> int | None:
        if self._failure or self.on_disk([name]):
            return super().size(name)
        if name not in self._sizes:
            self._sizes[name] = None
            with self._asking():
                self._sizes[name] = hub.get_hf_file_metadata(self._url(name)).size
        return self._sizes[name]

    def open(self, name: str) -> OpenFile:
        """A file that has not been downloaded is read where it is."""
        if self.on_disk([name]) or not (size := self.size(name)):
            return super().open(name)
        return _RemoteFile(Path(self.name, name), size, self._url(name))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            is_absent = re.search("is missing|no such file|has no (file|GGUF|token)", str(error))
            if not (self._failure and is_absent):
                raise
            raise self._unreachable(self._failure) from error

    def _fetch(self, names: Iterable[str], bar: Any) -> list[str]:
        names = [name for name in names if self._listing is None or name in self._listing]
        for name in names:
            if self._failure is None and not self.on_disk([name]):
                with self._asking():
                    inner = self._prefix + name
                    path = hub.hf_hub_download(
                        self._id, inner, revision=self.revision, tqdm_class=bar
                    )
                    # The first file fixes the commit, so a push cannot mix two models.
                    snapshot = Path(path).parents[inner.count("/")]
                    self.path, self.revision = snapshot / self._prefix, snapshot.name
        return self.on_disk(names)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Weights are fetched last, so a copy in the cache that has those is whole."""
        try:
            yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            cause = cause if isinstance(cause, Exception) else error
            if _status(cause) in _REFUSALS and self.path.is_dir():
                self._failure, self._listing = cause, None
            elif self._listing is not None or _status(cause) != 404:
                raise self._unreachable(cause) from error

    def _check_disk(self, names: Sequence[str]) -> None:
        disk = next(path for path in (self.path, *self.path.parents) if path.exists())
        needed, free = sum(self.size(name) or 0 for name in names), shutil.disk_usage(disk).free
        blobs = Path(constants.HF_HUB_CACHE).glob(f"models--{self._id.replace('/', '--')}/blobs/*")
        # What the cache has of this repository may be an earlier commit's copy, or a part.
        if needed > free + sum(path.stat().st_size for path in blobs if path.is_file()):
            raise CheckpointError(
                f"{self.name} has {size_text(needed)} to download, and the disk of "
                f"{constants.HF_HUB_CACHE} has {size_text(free)} free; make room, or set HF_HOME"
            )

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self._id, self._prefix + name, revision=self.revision)

    def _unreachable(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"{self.name!r} is not a folder, and could not be fetched from the Hugging Face Hub "
            f"({_advice(error)}); check the name, the connection, and `hf auth login` for a "
            "private or gated model"
        )


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_refusal(error: Exception) -> bool:
    status = _status(error) or 500
    return status >= 500 or status in _REFUSALS or isinstance(error, errors.RepositoryNotFoundError)


def _advice(error: Exception) -> str:
    """The Hub's words come after those of the HTTP library."""
    words = re.sub(r"\(Request ID: [^)]*\)", "", str(error)).split()
    return "".join(filter(str.isprintable, " ".join(words)))[:800]


class _RemoteFile(OpenFile):
    """For reading a header without the rest of its file."""

    def __init__(self, path: Path, size: int, url: str) -> None:
        self.path, self.size, self._url = path, size, url
        self._start, self._held = 0, bytearray()
        self.close = lambda: None

    def _read_into(self, start: int, buffer: Any) -> None:
        count = len(buffer)
        if not self._start <= start <= self._start + len(self._held) - count:
            self._held = self._get(start, min(self.size, start + max(count, _READ_AHEAD)))
            self._start = start
        memoryview(buffer)[:] = self._held[start - self._start :][:count]

    def _get(self, start: int, end: int) -> bytearray:
        headers = utils.build_hf_headers()  # type: ignore[attr-defined, unused-ignore]
        headers["Range"] = f"bytes={start}-{end - 1}"
        data, timeout = bytearray(), constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with hub.get_session().stream(
                "GET", self._url, headers=headers, timeout=timeout, follow_redirects=True
            ) as response:
                hub.hf_raise_for_status(response)
                at = start if response.status_code == 206 else 0  # a mirror may send it all
                for part in response.iter_bytes():
                    data += part[max(0, start - at) : end - at]
                    if (at := at + len(part)) >= end:
                        return data
        except Exception as error:
            raise CheckpointError(f"{self.path} cannot be read: {_advice(error)}") from error
        raise self.damaged("the Hub sent too little of it")


class _Reported(tqdm):  # type: ignore[misc, type-arg, unused-ignore]
    """A download's progress for `progress.listener`, in megabytes, from whichever thread."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._tell = progress.listener.get() or (lambda *_: None)
        self._stage, self._has_started = f"Downloading {options.get('desc')}, in MB", False
        options.pop("name", None)
        super().__init__(*args, **options | {"disable": False, "leave": False})

    def display(self, *args: Any, **options: Any) -> bool:
        if (done := self.n // 10**6 if self._has_started else 0) or not self._has_started:
            self._has_started = True
            self._tell(self._stage, int(done), int(self.total or 0) // 10**6)
        return False
