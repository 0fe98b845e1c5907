"""Checks a Python dependency without importing it."""

from __future__ import annotations

import importlib.metadata
import importlib.util

from bitlathe_core._loader.versions import parse_range, satisfies


def require_package(
    name: str, versions: str = "", *, module: str | None = None, fix: str | None = None
) -> str:
    """Returns the version of the installed distribution `name`, which must be among `versions`.

    `module` is a top-level module that must be importable as well. Raises ModuleNotFoundError if
    the package is missing, and ImportError if its version is wrong. Both end with `fix`.
    """
    allowed = parse_range("require_package", versions)
    if module is not None and not module.isidentifier():
        raise ValueError(f"require_package: module is {module!r}; pass a top-level module's name")
    needed = f"{name}{versions} is needed"
    fix = "Fix: " + (fix or f'pip install "{name}{versions}"')
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        version = ""
    if not version or (module and not _importable(module)):
        raise ModuleNotFoundError(f"{needed}, and is not installed. {fix}", name=module or name)
    if not satisfies(version, allowed):
        raise ImportError(f"{needed}, but {version} is installed. {fix}", name=module or name)
    return version


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ValueError:  # It is already imported, and has no __spec__.
        return True
