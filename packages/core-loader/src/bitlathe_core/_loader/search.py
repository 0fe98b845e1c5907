"""Where libraries are looked for. Nothing here loads one."""

from __future__ import annotations

import csv
import glob
import os
import site
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bitlathe_core._loader import systems
from bitlathe_core._loader.binary import Unusable, read_binary
from bitlathe_core._loader.names import Names, newest_first
from bitlathe_core._loader.native import import_native
from bitlathe_core._loader.report import Attempt
from bitlathe_core._loader.spec import LibrarySpec


class Candidate(NamedTuple):
    via: str
    path: Path
    name: str
    """What it is matched by: its file name, or the name that a loaded library declares."""
    dll_folders: Sequence[Path] = ()
    on_disk: bool = True
    """If false, the system holds it in memory, and the file may be gone or may never have been."""


Findings = Iterator[Candidate | Attempt]


def _variables(spec: LibrarySpec, names: Names) -> Findings:
    for variable in spec.env:
        if value := os.environ.get(variable):
            yield from _in_folders(variable, _split(value), names, systems.current().subfolders)
        else:
            yield Attempt(variable, None, "missing", "the variable is unset or empty")


def _process(spec: LibrarySpec, names: Names) -> Findings:
    found = []
    for path in loaded_paths():
        if names.may_match(path.name):
            name = path.name if names.rank(path.name) is not None else declared_name(path)
            found.append(Candidate("process", path, name, on_disk=False))
    yield from _best_first(found, names) or [Attempt("process", None, "missing", "not loaded yet")]


def _wheels(spec: LibrarySpec, names: Names) -> Findings:
    """Any installed wheel counts, since each lists its files in its RECORD."""
    found = []
    for folder in _import_folders():
        for record in sorted(folder.glob("*.dist-info/RECORD")):
            paths = [Path(os.path.normpath(folder / file)) for file in _recorded(record, names)]
            found += [Candidate("wheel", path, path.name) for path in paths]
    nothing = Attempt("wheel", None, "missing", "no installed wheel has it")
    yield from _best_first(found, names) or [nothing]


def _conda(spec: LibrarySpec, names: Names) -> Findings:
    """The running environment comes before the activated one. A venv is laid out the same way."""
    own = sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir()
    prefixes = [sys.prefix if own else None, os.environ.get("CONDA_PREFIX")]
    if not any(prefixes):
        yield Attempt("conda", None, "missing", "no environment is active")
    subfolders = ("Library/bin", "bin") if systems.current() is systems.WINDOWS else ("lib",)
    for prefix in dict.fromkeys(filter(None, prefixes)):
        yield from _in_folders("conda", [prefix], names, subfolders)


def _defaults(spec: LibrarySpec, names: Names) -> Findings:
    for pattern in map(Path, spec.folders):
        if pattern.is_absolute():  # Otherwise it is meant for another system.
            literal = str(pattern)
            matches = [literal] if os.access(literal, os.F_OK) else glob.glob(literal)  # noqa: PTH207
            roots = newest_first(matches) or [literal]
            yield from _in_folders("default", roots, names, systems.current().subfolders)


def _system(spec: LibrarySpec, names: Names) -> Findings:
    """Retraces the system's search. Given a bare name, it would load a file unchecked."""
    system = systems.current()
    if system is systems.WINDOWS:
        yield from _in_folders("system", [str(systems.system32())], names)
    for variable in system.variables:
        yield from _in_folders("system", _split(os.environ.get(variable, "")), names)
    if system is systems.LINUX:
        cached = [path for path in systems.linker_cache() if names.may_match(path.split("/")[-1])]
        found = [Candidate("system", path, path.name) for path in map(Path, cached)]
        nothing = Attempt("system", systems.LINKER_CACHE, "missing", "not listed")
        yield from _best_first(found, names) or [nothing]
    yield from _in_folders("system", systems.folders(), names)
    if system is systems.MACOS:  # Its own libraries are in the dyld cache, and have no files.
        for name in names.patterns:
            if not glob.has_magic(name):
                yield Candidate("system", Path("/usr/lib", name), name, on_disk=False)


SEARCH_ORDER: tuple[Callable[[LibrarySpec, Names], Findings], ...] = (
    _variables,
    _process,
    _wheels,
    _conda,
    _defaults,
    _system,
)


def loaded_paths() -> list[Path]:
    return [Path(os.fsdecode(path)) for path in import_native("bitlathe_core").loaded_paths()]


def declared_name(path: Path) -> str:
    """The name under which the system knows a loaded file, such as libfoo.so.2 for .so.2.1."""
    with suppress(Unusable):
        return read_binary(path).own_name or path.name
    return path.name


def _split(value: str) -> list[str]:
    """To the system an empty element means the current folder, so it is dropped."""
    return [folder.strip('"') for folder in value.split(os.pathsep) if folder]


def _in_folders(
    via: str, roots: Iterable[str], names: Names, subfolders: Sequence[str] = ("",)
) -> Findings:
    found: list[Candidate] = []
    for root in map(Path, dict.fromkeys(roots)):
        if not root.is_absolute():
            reason = "skipped: the path is relative, and the current folder is never searched"
            yield Attempt(via, root, "missing", reason)
            continue
        folders = [root / subfolder for subfolder in subfolders]
        try:
            if root.is_file():
                files = [root]
            else:
                root.stat()
                files = [file for folder in folders for file in _list(folder, names)]
        except OSError as error:
            yield Attempt(via, root, "missing", str(error.strerror))
            continue
        here = [Candidate(via, file, file.name, folders) for file in files]
        if not _best_first(here, names):
            yield Attempt(via, root, "missing", "not in this folder")
        found += here
    yield from _best_first(found, names)


def _list(folder: Path, names: Names) -> list[Path]:
    try:
        listed = os.listdir(folder)  # noqa: PTH208 - a Path for each of thousands of files is slow.
    except OSError:  # A folder that may not be listed can still let its files be opened.
        listed = [name for name in names.patterns if os.access(folder / name, os.F_OK)]
    return [folder / name for name in newest_first(filter(names.may_match, listed))]


def _best_first(found: Sequence[Candidate], names: Names) -> list[Candidate | Attempt]:
    """Orders the matches by the spec's names, after a rejection for each other version."""
    matches = [candidate for candidate in found if names.rank(candidate.name) is not None]
    seen = {os.path.realpath(candidate.path) for candidate in matches}
    others = []
    for via, path, name, *_ in found:
        if names.is_other_version(name) and (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            others.append(
                Attempt(via, path, "rejected", f"wrong version by its name: {names} is needed")
            )
    return [*others, *sorted(matches, key=lambda candidate: names.rank(candidate.name) or 0)]


def _import_folders() -> list[Path]:
    """sys.path, without the current folder that `python -m` and `python -c` put there."""
    folders = [Path(entry) for entry in dict.fromkeys(sys.path) if isinstance(entry, str)]
    installed = {*map(Path, site.getsitepackages()), Path(site.getusersitepackages())}
    return [
        folder
        for folder in folders
        if folder.is_absolute() and (folder in installed or not _is_current(folder))
    ]


def _is_current(folder: Path) -> bool:
    with suppress(OSError):
        return folder.samefile(os.curdir)
    return False


def _recorded(record: Path, names: Names) -> list[str]:
    with suppress(OSError, csv.Error):  # A damaged wheel must not hide the others.
        text = record.read_text("utf-8", "surrogateescape")
        lowered = text.lower()
        if any(stem in lowered for stem in names.stems):  # Most wheels need no parsing.
            files = (row[0] for row in csv.reader(text.splitlines()) if row and "\0" not in row[0])
            return newest_first(file for file in files if names.may_match(file.rpartition("/")[2]))
    return []
