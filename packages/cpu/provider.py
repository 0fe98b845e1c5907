"""Finds the shared provider of metadata, which an sdist carries and a checkout has at its root."""

import runpy
from pathlib import Path

_ROOT = Path() if Path("PKG-INFO").exists() else Path("../..")
Package = runpy.run_path(str(_ROOT / "cmake" / "wheel_metadata.py"))["Package"]
