"""Replacing a folder's model all at once, so that a failed save leaves the old one whole."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from bitlathe._checkpoint.companions import module_files, tokenizer_files
from bitlathe._checkpoint.files import CONFIG, KEPT, OLD, README
from bitlathe._checkpoint.location import Folder
from bitlathe._checkpoint.manifest import fingerprint, our_files, record_files, weight_files
from bitlathe_core.errors import CheckpointError

_NEW, _LOCK = ".bitlathe-new-", ".bitlathe-lock"
_THEIRS = "files that bitlathe did not write"


def check_writable(operation: str, folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise NotADirectoryError(f"{operation}: {existing} is not a folder; name a folder to write")
    try:
        Path(tempfile.mkdtemp(prefix=".bitlathe-probe-", dir=existing)).rmdir()
    except OSError as error:
        raise type(error)(f"{operation}: cannot write in {existing}: {error.strerror}") from error


def check_file_writable(operation: str, path: Path) -> None:
    if path.is_dir():
        example = path / "model.gguf"
        raise IsADirectoryError(f"{operation}: {path} is a folder; name a file, such as {example}")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{operation}: {path} is not a regular file; name another")
    check_writable(operation, path.parent)


@contextmanager
def staging(folder: Path, is_lossy: Callable[[Path], bool] = lambda new: False) -> Iterator[Path]:
    """Gives an empty folder to write in, whose files replace the model's if the block finishes.

    Files that are not the model's stay. The folder itself is never renamed, since it may be a
    mount point or someone's working directory. If `is_lossy` says so of the new folder, the old
    model is kept as if it were the user's.
    """
    with _scratch_in(folder) as new:
        yield new
        kept = _commit(new, folder, keeps_ours := is_lossy(new))
        for path in folder.glob(OLD + "*"):  # those of killed saves too
            shutil.rmtree(path, ignore_errors=True)
    _warn_of(kept, "the old model, which has more than the new one," if keeps_ours else _THEIRS)


@contextmanager
def staging_file(path: Path, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """Gives a path to write, whose file takes the place of `path` if the block finishes."""
    kept = None
    with _scratch_in(path.parent) as scratch, ExitStack() as undo:
        # No tool that searches the folder for models should find an unfinished one.
        yield (new := scratch / "unfinished")
        with new.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, new)
        if os.path.lexists(path) and not is_ours(path):
            (kept := _free_subfolder(path.parent)).mkdir()
            undo.callback(kept.rmdir)
            undo.callback(_move_back, path, kept / path.name)
            path.replace(kept / path.name)
        new.replace(path)
        undo.pop_all()
    _warn_of(kept, _THEIRS)


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """An empty subfolder, while no other save writes here. A failure leaves no new folder."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK):
            for path in folder.glob(_NEW + "*"):  # those of killed saves, which may fill the disk
                shutil.rmtree(path, ignore_errors=True)
            new = Path(tempfile.mkdtemp(prefix=_NEW, dir=folder))
            try:
                yield new
            finally:
                shutil.rmtree(new, ignore_errors=True)
                with suppress(OSError):  # on Windows, filelock removes it
                    (folder / _LOCK).unlink()
    except BaseException as error:
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(folder)  # a failed write names no file
        for path in created:
            with suppress(OSError):
                path.rmdir()
        raise


def _free_subfolder(folder: Path) -> Path:
    numbered = (folder / f"{KEPT}{number}" for number in itertools.count(1))
    return next(path for path in numbered if not os.path.lexists(path))


def _warn_of(kept: Path | None, what: str) -> None:
    if kept:
        names = ", ".join(sorted(path.name for path in kept.iterdir()))
        warnings.warn(f"moved {what} to {kept}: {names}", stacklevel=6)


def _leaving(new: Path, folder: Path) -> tuple[set[str], set[str]]:
    """The files that must make way: ours, and the user's."""
    ours = our_files(folder)
    if README not in ours and os.path.lexists(folder / README):
        (new / README).unlink()
    arriving = {path.name for path in new.iterdir()}
    names = weight_files(folder) | {name for name in arriving if os.path.lexists(folder / name)}
    if tokenizer_files(Folder(new)):
        names.update(tokenizer_files(Folder(folder)))
    if CONFIG in names:  # the rest of the model that it describes
        with suppress(CheckpointError):
            names.update(module_files(Folder(folder)))
    if CONFIG in names - ours:
        names.update(path.name for path in folder.glob("*pytorch_model*.*"))
    theirs = {name.partition("/")[0] for name in names} - ours
    unchanged = theirs & arriving - weight_files(new) - {CONFIG}
    if all(n in unchanged and fingerprint(new / n) == fingerprint(folder / n) for n in theirs):
        for name in theirs:  # they stay where they are, and stay the user's
            (shutil.rmtree if (new / name).is_dir() else os.unlink)(new / name)
        return ours, set()
    return ours, theirs


def _commit(new: Path, folder: Path, keeps_ours: bool) -> Path | None:
    """Returns the subfolder to which the user's files were moved, if any were."""
    ours, theirs = _leaving(new, folder)
    if keeps_ours:
        ours, theirs = set(), ours | theirs
    record_files(new)
    _flush(new, folder)
    kept = _free_subfolder(folder)
    with ExitStack() as undo:
        old = Path(tempfile.mkdtemp(prefix=OLD, dir=folder))
        undo.callback(old.rmdir)
        if theirs:
            kept.mkdir()
            undo.callback(kept.rmdir)
        # The config leaves first and arrives last, so a reader that sees the same config before
        # and after it opens the other files has opened one model.
        leaving = sorted(ours | theirs, key=lambda name: name != CONFIG)
        arriving = sorted(new.iterdir(), key=lambda path: path.name == CONFIG)
        moves = [(folder / name, (old if name in ours else kept) / name) for name in leaving]
        for source, target in moves + [(path, folder / path.name) for path in arriving]:
            undo.callback(_move_back, source, target)
            source.replace(target)
        undo.pop_all()
    return kept if theirs else None


def _flush(new: Path, folder: Path) -> None:
    """Puts the new files on the disk, with the permissions of those that they replace."""
    new_weights, old_weights = weight_files(new), sorted(weight_files(folder))
    for path in new.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:  # a full disk may be reported only now
                os.fsync(file.fileno())
        name = str(path.relative_to(new))
        old = folder / (old_weights[0] if name in new_weights and old_weights else name)
        if old.exists() and old.is_dir() == path.is_dir():
            shutil.copymode(old, path)


def _move_back(source: Path, target: Path) -> None:
    if os.path.lexists(target) and not os.path.lexists(source):
        target.replace(source)
