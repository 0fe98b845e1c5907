"""Finds a package's own native pieces, whether it is installed or run from a checkout."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import threading
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

_BUILD_FOLDERS = ("build", "build/*", "cmake-out")
_lock = threading.RLock()


def import_native(package: str, *, lazy: bool = False) -> ModuleType:
    """Imports `<package>._native` from the package, else a checkout's `build`, else `cmake-out`.

    Raises ImportError, which says how to build the module, if it is in none of them. If `lazy`, the
    import and its errors wait until an attribute is first read.
    """
    if lazy:
        return _lazy_native(package)
    name = f"{package}._native"
    parent = importlib.import_module(package)
    if not hasattr(parent, "__path__"):
        raise ValueError(f"import_native: {package!r} is a module; pass the name of its package")
    with _lock:
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
        folders = [Path(folder) for folder in parent.__path__]
        projects = [project for folder in folders for project in _projects_above(folder)]
        for pattern in _BUILD_FOLDERS:
            for project in projects:
                for suffix in EXTENSION_SUFFIXES:
                    if files := list(project.glob(f"{pattern}/{package}/_native{suffix}")):
                        return _import_file(name, max(files, key=lambda f: f.stat().st_mtime))

    folders += [project / pattern / package for pattern in _BUILD_FOLDERS for project in projects]
    fix = f"reinstall the wheel that provides {package}"
    if projects:
        fix = f"in {projects[-1]}, run `cmake -S . -B cmake-out && cmake --build cmake-out`"
    looked = "".join(f"\n  {folder}" for folder in folders)
    raise ImportError(f"{name} is not built. Looked in:{looked}\nFix: {fix}", name=name)


def include_folder() -> Path:
    """Returns the folder to give a C++ compiler for <bitlathe/function_table.h>."""
    package = Path(__file__).parent.parent
    installed = package / "include"
    return installed if installed.is_dir() else package.parent.parent / "include"


def _lazy_native(package: str) -> ModuleType:
    proxy = ModuleType(f"{package}._native")

    def fetch(name: str) -> object:
        value = vars(proxy)[name] = getattr(import_native(package), name)
        return value

    vars(proxy)["__getattr__"] = fetch
    return proxy


def _projects_above(package: Path) -> list[Path]:
    """The CMake projects that hold a package's source, innermost first."""
    projects = []
    for folder in package.parents[:4]:  # As far as the root of <root>/packages/<name>/src.
        if folder.name in ("site-packages", "dist-packages"):
            break  # A virtual environment inside a checkout must not mix in that checkout's build.
        if (folder / "CMakeLists.txt").is_file():
            projects.append(folder)
        if (folder / ".git").exists():
            break
    return projects


def _import_file(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module
    return module
