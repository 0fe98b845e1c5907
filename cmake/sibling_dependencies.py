"""Writes the meta-package's dependencies, so that its sibling wheels come from the same source.

A plain `bitlathe-cpu==X` is right for a release. From a checkout it would send pip to the index,
where it finds nothing or another build.
"""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parent.parent
_PIP_CLONES = ("pip-install-", "pip-req-build-", "pip-wheel-")
_building_sdist = False


def build_state(state: str) -> None:
    global _building_sdist
    _building_sdist = state == "sdist"


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    def resolved(requirements: list[str]) -> list[str]:
        return [_resolve(requirement, project["version"]) for requirement in requirements]

    return {
        "dependencies": resolved(settings["dependencies"]),
        "optional-dependencies": {name: resolved(it) for name, it in settings["extras"].items()},
    }


def _resolve(requirement: str, version: str) -> str:
    """Turns "packages/cpu", with or without "; marker", into a requirement for its wheel."""
    if not requirement.startswith("packages/"):
        return requirement
    path, _, marker = requirement.partition(";")
    folder = path.strip().removeprefix("packages/")
    name = "bitlathe-" + folder.split("-")[0]
    return _sibling(name, folder, version) + (f" ;{marker}" if marker else "")


def _sibling(name: str, folder: str, version: str) -> str:
    if _building_sdist or (_ROOT / "PKG-INFO").exists():
        return f"{name}=={version}"
    if (_ROOT / ".git").exists() and any(part.startswith(_PIP_CLONES) for part in _ROOT.parts):
        # pip deletes its clone before it builds the dependencies, so name the clone's origin.
        return (
            f"{name} @ git+{_origin()}@{_git('rev-parse', 'HEAD')}#subdirectory=packages/{folder}"
        )
    return f"{name} @ {(_ROOT / 'packages' / folder).as_uri()}"


def _origin() -> str:
    url = _git("remote", "get-url", "origin")
    if Path(url).is_absolute():
        url = Path(url).as_uri()
    elif "://" not in url:  # git's short form, user@host:path
        url = "ssh://" + url.replace(":", "/", 1)
    return url.replace("file:///", "file://localhost/", 1)  # pip 23 wants a host


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=_ROOT, text=True).strip()
