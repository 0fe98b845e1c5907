"""Tries each candidate in turn, and keeps the first good one."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bitlathe_core._loader import systems
from bitlathe_core._loader.binary import Binary, Unusable, read_binary
from bitlathe_core._loader.imports import check_dyld_override, check_elf_imports, missing_dlls
from bitlathe_core._loader.names import Names
from bitlathe_core._loader.native import import_native
from bitlathe_core._loader.report import Attempt, LibraryNotFound
from bitlathe_core._loader.search import SEARCH_ORDER, Candidate
from bitlathe_core._loader.spec import LibrarySpec
from bitlathe_core._loader.versions import parse_range, satisfies


@dataclass(frozen=True, eq=False)
class Library:
    """A loaded library, from `load_library`. It stays loaded until the process ends."""

    spec: LibrarySpec = field(repr=False)
    path: Path
    found_via: str
    """A variable's name, or "process", "wheel", "conda", "default" or "system"."""
    _handle: Any = field(repr=False)
    version: str | None = None
    """What the spec's `read_version` returned."""
    attempts: tuple[Attempt, ...] = field(default=(), repr=False)
    """All that was tried, ending with this file."""

    @property
    def name(self) -> str:
        return self.spec.name

    def has(self, symbol: str) -> bool:
        if not isinstance(symbol, str):
            raise TypeError(f"Library: the symbol is {symbol!r}; pass its name as a string")
        return bool(self._handle.address(os.fsencode(symbol)))

    def address(self, symbol: str) -> int:
        """Returns the address of a function or variable. Raises ValueError if there is none."""
        if not self.has(symbol):
            raise ValueError(
                f"Library.address: {self.path} has no symbol {symbol!r}; list it in the spec's "
                "`symbols` to skip such copies, or ask `has` first"
            )
        return int(self._handle.address(os.fsencode(symbol)))

    def __reduce__(self) -> tuple[Any, ...]:
        return load_library, (self.spec,)  # Addresses mean nothing in another process.


_libraries: dict[LibrarySpec, Library] = {}
_lock = threading.RLock()


def _renew_lock() -> None:
    """A thread that held the lock during a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def load_library(spec: LibrarySpec) -> Library:
    """Finds and loads a library, once. Raises LibraryNotFound, which is not remembered."""
    if not isinstance(spec, LibrarySpec):
        raise TypeError(f"load_library: got {spec!r}; pass a LibrarySpec")
    if spec not in _libraries:
        with _lock:
            if spec not in _libraries:
                _libraries[spec] = _search(spec)
    return _libraries[spec]


def _search(spec: LibrarySpec) -> Library:
    names = Names(spec)
    attempts: list[Attempt] = []
    seen = set()
    for found in (found for step in SEARCH_ORDER for found in step(spec, names)):
        if isinstance(found, Attempt) and found.outcome == "missing":
            attempts.append(found)
            continue
        # Links and overlapping steps lead to one file many times.
        key = (type(found), os.path.realpath(found.path or ""))
        if key in seen:
            continue
        seen.add(key)
        if isinstance(found, Attempt):
            attempts.append(found)
            continue
        try:
            library = _load(spec, found)
        except FileNotFoundError:
            attempts.append(Attempt(found.via, found.path, "missing", "not in the system's cache"))
        except Unusable as error:
            attempts.append(Attempt(found.via, found.path, "rejected", str(error)))
        else:
            return replace(library, attempts=(*attempts, Attempt(found.via, found.path, "loaded")))

    fix = spec.fix or f"install {spec.name}{spec.versions}"
    variable = (spec.env or systems.current().variables)[0]
    fix += f", or add a good copy's folder to {variable}"
    raise LibraryNotFound(spec.name, attempts, fix, names.patterns)


def _load(spec: LibrarySpec, candidate: Candidate) -> Library:
    handle = _open(spec, candidate)
    try:
        return _verify(Library(spec, candidate.path.absolute(), candidate.via, handle))
    except BaseException:
        # Left in the process, it and its dependencies would stand in for good copies of that name.
        handle.close()
        raise


def _open(spec: LibrarySpec, candidate: Candidate) -> Any:
    path, system = candidate.path, systems.current()
    binary = read_binary(path) if candidate.on_disk else Binary()
    if candidate.via != "process":
        for dependency in spec.dependencies:
            try:
                load_library(dependency)
            except LibraryNotFound as error:
                details = str(error).replace("\n", "\n    ")
                raise Unusable(f"it needs {dependency.name}. {details}") from None
    if system is systems.LINUX and binary.needs:
        check_elf_imports(path, binary)
    if system is systems.MACOS and candidate.on_disk:
        check_dyld_override(path)
    native = import_native("bitlathe_core")
    try:
        return native.open(os.fsencode(path), [*map(os.fsencode, candidate.dll_folders)])
    except OSError as error:
        if candidate.via == "system" and not candidate.on_disk:
            raise FileNotFoundError from None
        reason = f"it does not load: {str(error).removeprefix(f'{path}: ')}"
    if system is systems.WINDOWS and (missing := missing_dlls(path, binary, candidate.dll_folders)):
        reason += f"; missing: {', '.join(missing)}"
    raise Unusable(reason)


def _verify(library: Library) -> Library:
    spec = library.spec
    if missing := [symbol for symbol in spec.symbols if not library.has(symbol)]:
        raise Unusable(f"it lacks the symbols {', '.join(missing)}")
    if spec.read_version is None:
        return library
    try:
        version = str(spec.read_version(library))
    except Exception as error:
        raise Unusable(f"its version cannot be read: {error!r}") from None
    if not satisfies(version, parse_range("LibrarySpec", spec.versions)):
        raise Unusable(f"its version is {version}, and {spec.versions} is needed")
    return replace(library, version=version)
