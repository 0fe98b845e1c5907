#!/usr/bin/env python3
"""Builds the core, one backend and bitlathe with no index, and runs `bitlathe verify` from them.

Run it with the Python that has torch. It installs into a temporary environment, which borrows that
Python's packages and changes none. Other options, such as --device, go to `bitlathe verify`.
"""

from __future__ import annotations

import argparse
import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENDORS = json.loads((ROOT / "matrix.json").read_text(encoding="utf-8"))["vendors"]
FOLDERS = {"cpu": "cpu"} | {name: vendor["folder"] for name, vendor in VENDORS.items()}
DEVICES = {"cuda": "cuda", "cutedsl": "cuda", "mps": "mps", "ascend": "npu"}
"""The others take the CPU's tensors."""
MODELS_MARKER = re.compile(r"""; *extra == ['"]models['"]$""")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--backend", choices=FOLDERS, default="cuda", help="by default cuda")
    parser.add_argument(
        "--find-links", type=Path, metavar="FOLDER", help="wheels of the packages that Python lacks"
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="keep the JSON report here")
    parser.add_argument(
        "--sanitize",
        choices=("memcheck", "racecheck", "synccheck", "initcheck"),
        help="run smaller cases under this tool of NVIDIA's compute-sanitizer",
    )
    options, others = parser.parse_known_args()
    if options.find_links and not options.find_links.is_dir():
        parser.error(f"--find-links {options.find_links} is not a folder")
    if options.report and (options.report.is_dir() or not options.report.parent.is_dir()):
        parser.error(f"--report {options.report} is not a file in a folder that exists")
    if options.sanitize and not shutil.which("compute-sanitizer"):
        parser.error("--sanitize needs compute-sanitizer, from the CUDA toolkit, on PATH")
    return options, others


def make_environment(folder: Path) -> Path:
    """Returns its Python. `--system-site-packages` would not reach a virtual environment's."""
    venv.create(folder, symlinks=os.name != "nt")
    prefixes = {"base": str(folder), "platbase": str(folder)}
    paths = sysconfig.get_paths("nt" if os.name == "nt" else "posix_prefix", prefixes)
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(sys.path[1:]), encoding="utf-8")
    return Path(paths["scripts"], "python")


def build_requirements(project: Path) -> list[str]:
    text = (project / "pyproject.toml").read_text(encoding="utf-8")
    (listed,) = re.findall(r"^requires = (\[.*?\])$", text, re.MULTILINE | re.DOTALL)
    return list(ast.literal_eval(listed))


def requirements(wheel: Path) -> list[str]:
    """Without our own wheels: the meta-package asks for the CPU's, which takes minutes to build."""
    with zipfile.ZipFile(wheel) as archive:
        (info,) = (it for it in zipfile.Path(archive).iterdir() if it.name.endswith(".dist-info"))
        listed = metadata.PathDistribution(info).requires or []
    return [line for line in listed if not line.startswith("bitlathe")]


def install(python: Path, backend: str, find_links: Path | None, wheel_folder: Path) -> None:
    def pip(step: str, *arguments: str | Path) -> None:
        print(step, file=sys.stderr)
        command = [python, "-m", "pip", *arguments, "--no-index", "--disable-pip-version-check"]
        command += [f"--find-links={find_links}"] if find_links else []
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            is_missing = "No matching distribution" in done.stdout
            sys.exit(done.stdout + "Put its wheel in a folder for --find-links." * is_missing)

    projects = [ROOT / "packages" / "core-loader", ROOT / "packages" / FOLDERS[backend], ROOT]
    tools = [line for project in projects for line in build_requirements(project)]
    pip("installing the build's requirements", "install", *tools)
    build = "wheel", "--no-deps", "--no-build-isolation", f"--wheel-dir={wheel_folder}"
    pip(f"building the core, {backend} and bitlathe", *build, *projects)

    wheels = list(wheel_folder.glob("*.whl"))
    needed = [line for wheel in wheels for line in requirements(wheel)]
    pip("installing their requirements", "install", *(it for it in needed if "extra ==" not in it))
    models = [MODELS_MARKER.sub("", line) for line in needed if MODELS_MARKER.search(line)]
    pip("installing the `models` extra", "install", *models)
    pip("installing the wheels", "install", "--no-deps", "--ignore-installed", *wheels)


def under_sanitizer(tool: str, command: list[str]) -> list[str]:
    return [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        "--target-processes=all",  # only the workers use the GPU
        "--launch-timeout=0",
        "--report-api-errors=no",  # bitlathe and torch check each call's status
        *command,
        "--shrink=8",
    ]


def main() -> int:
    options, others = parse_arguments()
    # It would come before the new wheels. What it names is borrowed with the rest.
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory(prefix="bitlathe-verify-") as folder:
        python, report = make_environment(Path(folder, "environment")), Path(folder, "report.json")
        install(python, options.backend, options.find_links, Path(folder, "wheels"))
        device = DEVICES.get(options.backend, "cpu")
        command = [str(python), "-m", "bitlathe", "verify", f"--device={device}"]
        if options.sanitize:
            # Each tensor gets its own allocation, so the tool knows where it ends.
            os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
            command = under_sanitizer(options.sanitize, command)
        status = subprocess.run([*command, *others, f"--report={report}"]).returncode

        # compute-sanitizer can exit with 0 after the program has died.
        if not (report.exists() and (text := report.read_text(encoding="utf-8"))):
            sys.exit("bitlathe verify ended without a report")
        if options.report:
            options.report.write_text(text, encoding="utf-8")
    found = json.loads(text)
    if options.backend not in [it["name"] for it in found["backends"] if it["state"] == "ready"]:
        sys.exit(f"{options.backend} was not ready to be verified")
    return 0 if status == 0 and found["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
