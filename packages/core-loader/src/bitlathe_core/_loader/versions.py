"""Version ranges, as pip writes them. `packaging` is slow to import, so it waits for a range."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet


def parse_range(operation: str, versions: str) -> SpecifierSet | None:
    if not isinstance(versions, str):
        raise TypeError(f"{operation}: versions is {versions!r}; pass a string such as '>=2,<3'")
    if not versions:
        return None
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return SpecifierSet(versions)
    except InvalidSpecifier:
        raise ValueError(
            f"{operation}: versions is {versions!r}; pass a range such as '>=2,<3' or '==2.*'"
        ) from None


def satisfies(version: str, allowed: SpecifierSet | None) -> bool:
    if allowed is None:
        return True
    from packaging.version import InvalidVersion, Version

    try:
        return allowed.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False
