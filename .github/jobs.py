"""Turns matrix.json into the workflows' lists of jobs, as lines for $GITHUB_OUTPUT.

The arguments are the labels of the self-hosted runners that exist.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


def jobs(runners: list[str]) -> dict[str, list[dict[str, Any]]]:
    matrix = json.loads((ROOT / "matrix.json").read_text(encoding="utf-8"))
    vendors = matrix["vendors"]
    labels = {vendor["device_runner"] for vendor in vendors.values()}
    if unknown := set(runners) - labels:
        raise SystemExit(f"no vendor runs on {sorted(unknown)}; the labels are {sorted(labels)}")
    native = {
        name: vendor["platforms"]
        for name, vendor in vendors.items()
        if (ROOT / "packages" / vendor["folder"] / "CMakeLists.txt").exists()
    }
    return {
        "platforms": [
            {
                "platform": platform,
                "runner": facts["runner"],
                "native": " ".join(["core", "cpu", *(n for n in native if platform in native[n])]),
            }
            for platform, facts in matrix["platforms"].items()
        ],
        "vendors": [{"vendor": name} for name in vendors],
        "devices": [
            {"vendor": name, "runner": vendor["device_runner"]}
            for name, vendor in vendors.items()
            if vendor["device_runner"] in runners
        ],
    }


if __name__ == "__main__":
    for key, value in jobs(sys.argv[1:]).items():
        print(f"{key}={json.dumps(value)}")
