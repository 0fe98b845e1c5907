"""The files that `nox -s wheels` built."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DIST = (ROOT / os.environ.get("BITLATHE_WHEELS", "dist")).resolve()
VERSION = re.search(r'^version = "(.*?)"', (ROOT / "pyproject.toml").read_text("utf-8"), re.M)[1]

VENDORS = ["cuda", "cutedsl", "mps", "ascend", "arrayfire"]
PACKAGES = ["bitlathe", "bitlathe_core", "bitlathe_cpu", *(f"bitlathe_{name}" for name in VENDORS)]
NATIVE = [name for name in PACKAGES if name not in ("bitlathe", "bitlathe_cutedsl")]


def wheel(package):
    (path,) = DIST.glob(f"{package}-{VERSION}-*.whl")
    return path


def sdist(package):
    return DIST / f"{package}-{VERSION}.tar.gz"
