"""Checks the files that the system would pick by itself while it loads a candidate."""

from __future__ import annotations

import os
import re
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bitlathe_core._loader import systems
from bitlathe_core._loader.binary import Binary, Foreign, Unusable, read_binary
from bitlathe_core._loader.search import declared_name, loaded_paths


def check_elf_imports(path: Path, binary: Binary) -> None:
    """Raises Unusable if ld.so would load a dependency that is cut off or in the current folder.

    This follows the order in ld.so(8). A dependency that is missing is left for it to report.
    """
    loaded = loaded_paths()
    known = {file.name for file in loaded} | {binary.own_name}
    queue = deque([(path, binary, list[str]())])
    while queue:
        path, binary, inherited = queue.popleft()
        rpath = inherited if binary.runpath else [*_expand(binary.rpath, path), *inherited]
        for name in binary.needs:
            stem = name.partition(".")[0]
            known.update(declared_name(file) for file in loaded if file.name.startswith(stem))
            if name in known:
                continue
            known.add(name)
            folders = [*([] if binary.runpath else rpath), *_library_path_at_start()]
            folders += _expand(binary.runpath, path)
            if found := _resolve(_expand([name], path)[0], folders):
                queue.append((*found, rpath))


def check_dyld_override(path: Path) -> None:
    """Raises Unusable if dyld, which tries DYLD_LIBRARY_PATH before a full path, would swap it."""
    value = os.environ.get("DYLD_LIBRARY_PATH")
    for other in (Path(folder, path.name) for folder in (value.split(":") if value else [])):
        if _is_loadable(other):
            if not other.samefile(path):
                raise Unusable(f"macOS would load {other} in its place; unset DYLD_LIBRARY_PATH")
            return


def missing_dlls(path: Path, binary: Binary, dll_folders: Sequence[Path]) -> list[str]:
    """Windows says that a module could not be found, but not which."""
    windows = systems.system32()
    folders = [path.parent, *dll_folders, Path(sys.base_prefix), windows]
    known = {file.name.lower() for file in loaded_paths()}
    missing, queue = [], deque(binary.needs)
    while queue:
        name = queue.popleft()
        if name.lower() in known or name.lower().startswith(("api-ms-", "ext-ms-")):
            continue  # The latter are aliases inside Windows, and have no files.
        known.add(name.lower())
        file = next((folder / name for folder in folders if _exists(folder / name)), None)
        if file is None:
            missing.append(name)
        elif file.parent != windows:
            queue += _read_dependency(file).needs
    return missing


def _resolve(name: str, folders: list[str]) -> tuple[Path, Binary] | None:
    files = [Path(name)]
    if "/" not in name:
        files = [Path(folder, name) for folder in folders]
        files += [Path(file) for file in systems.linker_cache() if file.endswith(f"/{name}")]
        files += [Path(folder, name) for folder in systems.folders()]
    for file in filter(_exists, files):
        if not file.is_absolute():
            raise Unusable(
                f"its dependency {name} would come from the current folder; remove the empty or "
                "relative element from LD_LIBRARY_PATH or from the library's run path"
            )
        try:
            return file, _read_dependency(file)
        except Foreign:
            continue  # As ld.so does.
    return None


def _read_dependency(file: Path) -> Binary:
    try:
        return read_binary(file)
    except Unusable as error:
        raise type(error)(f"its dependency {file} is unusable: {error}") from None


def _is_loadable(file: Path) -> bool:
    with suppress(Unusable):
        read_binary(file)
        return True
    return False


def _exists(file: Path) -> bool:
    return os.access(file, os.R_OK)


def _expand(folders: Sequence[str], library: Path) -> list[str]:
    origin = str(library.parent)
    return [re.sub(r"\$ORIGIN\b|\$\{ORIGIN\}", lambda _: origin, folder) for folder in folders]


def _library_path_at_start() -> list[str]:
    """ld.so reads the variable once, so later changes to os.environ do not count."""
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        value = dict(entry.partition("=")[::2] for entry in entries).get("LD_LIBRARY_PATH")
    except OSError:
        value = os.environ.get("LD_LIBRARY_PATH")
    return re.split("[:;]", value) if value else []
