"""Stands in for CANN's compiler. It checks its command line, and builds what the real one does: a
shared library with the host's half of the source, which carries the device's half inside it.

The device's half is a program for the host shim, under AddressSanitizer.
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).parent / "include"
SHIM = Path(__file__).parents[2] / "simt"
EMBED = """
asm(R"(.section .rodata
stand_in_program: .incbin "program"
stand_in_program_end: .text)");
"""


def parse(arguments):
    parser = argparse.ArgumentParser("bisheng", allow_abbrev=False)
    parser.add_argument("--version", action="version", version="bisheng stand-in")
    parser.add_argument("-x", choices=["asc"], required=True)
    parser.add_argument("--npu-arch", choices=["dav-3510"], required=True)  # the one with SIMT
    for flag in ("--enable-simt", "-shared", "-fPIC"):
        parser.add_argument(flag, action="store_true", required=True)
    parser.add_argument("-std", choices=["c++17"], required=True)
    parser.add_argument("-O", choices=["0", "2", "3"], required=True)
    parser.add_argument("-g", action="store_true")
    parser.add_argument("-I", type=Path, action="append", default=[])
    parser.add_argument("-o", type=Path, required=True)
    parser.add_argument("sources", type=Path, nargs="+")
    options = parser.parse_args(arguments)
    for source in options.sources:
        if source.suffix != ".asc" or not source.is_file():
            parser.error(f"{source} is not an .asc file")
    if not any((folder / "simt_api/asc_simt.h").is_file() for folder in options.I):
        parser.error("'simt_api/asc_simt.h' file not found")
    return options


def translate(source):
    """Rewrites the two pieces of syntax that are not C++."""
    text = re.sub(
        r"(\w+(?:<[^<>;]*>)?)(\s*)<<<(.*?)>>>", r"::stand_in::launch<\1>\2(\3)", source.read_text()
    )
    text = re.sub(
        r"__launch_bounds__\((.*?)\)([^{]*\{)", r"\2 ::stand_in::check_launch_bounds(\1);", text
    )
    return f'#include "kernel_launch.h"\n#line 1 "{source.name}"\n{text}'


def build(source, include, library):
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    from simt.program import COMPILER, Program

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "host.cpp").write_text(source + EMBED)
        host = [COMPILER, "-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror", "-DSTAND_IN_HOST"]
        host += ["-Wno-unknown-pragmas", *(f"-I{path}" for path in (*include, SHIM)), "host.cpp"]
        try:
            shutil.copy(Program(source, include=include)._folder / "program", folder)
        except RuntimeError as error:
            sys.exit(str(error))
        link = ["-shared", "-fPIC", f"-L{os.environ['STAND_IN_LIBRARIES']}", "-lascendcl"]
        if subprocess.run([*host, *link, "-o", library], cwd=folder).returncode:
            sys.exit(1)


def main():
    options = parse(sys.argv[1:])
    source = "".join(map(translate, options.sources))
    folders = sorted({path.resolve().parent for path in options.sources})
    # Building takes a while, so each source is built once in a test run, whatever the options.
    headers = [path.read_text() for folder in folders for path in sorted(folder.glob("*.h"))]
    digest = hashlib.sha256("".join([source, *headers]).encode()).hexdigest()
    built = Path(os.environ["STAND_IN_LIBRARIES"]).parent / f"{digest}.so"
    if not built.exists():
        build(source, [*folders, INCLUDE], options.o.resolve())
        draft = built.with_suffix(f".{os.getpid()}")
        shutil.copy(options.o, draft)
        draft.replace(built)
    else:
        shutil.copy(built, options.o)


if __name__ == "__main__":
    main()
