"""Replacing a folder's model all at once, so that a failed save leaves the old one whole."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bitlathe._checkpoint.folder import CONFIG, INDEX, SHARDS, TOKENIZER_FILES, WEIGHTS

_NEW, _OLD = ".bitlathe-new-", ".bitlathe-old-"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write in, whose files replace the model's if the block finishes.

    Files that are not the model's stay. The folder itself is never renamed, since it may be a
    mount point or someone's working directory.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _turn(folder) as alone:
            new = Path(tempfile.mkdtemp(prefix=_NEW, dir=folder))
            try:
                yield new
                for path in new.rglob("*"):
                    if path.is_file():
                        with path.open("rb+") as file:  # a full disk may be reported only now
                            os.fsync(file.fileno())
                leftovers = [_commit(new, folder)]
            finally:
                shutil.rmtree(new, ignore_errors=True)
            if alone:  # then any others are from saves that were killed
                leftovers += [*folder.glob(_NEW + "*"), *folder.glob(_OLD + "*")]
            for path in leftovers:
                shutil.rmtree(path, ignore_errors=True)
    except BaseException:
        for path in created:
            with suppress(OSError):
                path.rmdir()
        raise


@contextmanager
def _turn(folder: Path) -> Iterator[bool]:
    """Waits for other saves to the folder. Gives False where the system cannot lock a folder."""
    with ExitStack() as stack:
        locked = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                locked = True
        yield locked


def _commit(new: Path, folder: Path) -> Path:
    """Returns the folder that the replaced files were moved to."""
    # The config leaves first and arrives last, so no reader can take a mixture for a model.
    arriving = sorted(new.iterdir(), key=lambda path: path.name == CONFIG)
    stale = [WEIGHTS, INDEX, SHARDS]
    if (new / "tokenizer_config.json").exists() or (new / "tokenizer.json").exists():
        stale += [name for name in TOKENIZER_FILES if "*" not in name] + ["chat_template.jinja"]
    names = {path.name for pattern in stale for path in folder.glob(pattern)}
    names |= {path.name for path in arriving if os.path.lexists(folder / path.name)}
    old = Path(tempfile.mkdtemp(prefix=_OLD, dir=folder))
    moves = [(folder / name, old / name) for name in sorted(names, key=lambda name: name != CONFIG)]
    moves += [(path, folder / path.name) for path in arriving]
    with ExitStack() as undo:
        undo.callback(old.rmdir)
        for source, target in moves:
            undo.callback(_move_back, source, target)
            source.replace(target)
        undo.pop_all()
    return old


def _move_back(source: Path, target: Path) -> None:
    if os.path.lexists(target) and not os.path.lexists(source):
        target.replace(source)
