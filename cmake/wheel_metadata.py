"""Writes the metadata that ties the wheels together: one version, and dependencies on each other.

A plain `bitlathe-cpu==X` is right for a release, which is built through the sdists. From a checkout
it would send pip to the index, where it finds nothing or another build.
"""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parent.parent
"""The checkout, or an unpacked sdist."""
_PIP_CLONES = ("pip-install-", "pip-req-build-", "pip-wheel-")
_MARKER = "(sys_platform == '{sys_platform}' and platform_machine == '{platform_machine}')"

Table = Mapping[str, Any]


class _Provider:
    is_release = (_ROOT / "PKG-INFO").exists()

    def build_state(self, state: str) -> None:
        self.is_release |= state == "sdist"


class Package(_Provider):
    """For a wheel under packages/: the meta-package's version, and the core in a release."""

    def dynamic_metadata(self, settings: Table, project: Table) -> dict[str, Any]:
        version, dependencies = _version(), list(settings["dependencies"])
        if self.is_release and project["name"] != "bitlathe-core":
            dependencies.append(f"bitlathe-core=={version}")
        return {"version": version, "dependencies": dependencies}


class Meta(_Provider):
    """For the meta-package: its siblings from the same source, and an extra for each vendor."""

    def dynamic_metadata(self, settings: Table, project: Table) -> dict[str, Any]:
        matrix = json.loads((_ROOT / "matrix.json").read_text(encoding="utf-8"))
        extras = dict(settings["extras"])
        for name, vendor in matrix["vendors"].items():
            platforms = (matrix["platforms"][platform] for platform in vendor["platforms"])
            marker = " or ".join(map(_MARKER.format_map, platforms))
            extras[name] = [f"{self._sibling(name, vendor['folder'])} ; {marker}"]
        siblings = self._sibling("core", "core-loader"), self._sibling("cpu", "cpu")
        return {
            "dependencies": [*siblings, *settings["dependencies"]],
            "optional-dependencies": extras,
        }

    def _sibling(self, name: str, folder: str) -> str:
        if self.is_release:
            return f"bitlathe-{name}=={_version()}"
        if (_ROOT / ".git").exists() and any(part.startswith(_PIP_CLONES) for part in _ROOT.parts):
            # pip deletes its clone before it builds the dependencies, so name the clone's origin.
            commit = _git("rev-parse", "HEAD")
            return f"bitlathe-{name} @ git+{_origin()}@{commit}#subdirectory=packages/{folder}"
        return f"bitlathe-{name} @ {(_ROOT / 'packages' / folder).as_uri()}"


def _version() -> str:
    file = _ROOT / "PKG-INFO" if (_ROOT / "PKG-INFO").exists() else _ROOT / "pyproject.toml"
    found = re.search(r'^(?:Version: |version = ")([^"\s]+)', file.read_text("utf-8"), re.MULTILINE)
    if found is None:
        raise ValueError(f"{file} has no version")
    return found[1]


def _origin() -> str:
    url = _git("remote", "get-url", "origin")
    if Path(url).is_absolute():
        url = Path(url).as_uri()
    elif "://" not in url:  # git's short form, user@host:path
        url = "ssh://" + url.replace(":", "/", 1)
    return url.replace("file:///", "file://localhost/", 1)  # pip 23 wants a host


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=_ROOT, text=True).strip()
