"""Checks Metal source with clang, and builds it as a library for host.cpp."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from simt.program import COMPILER

HERE = Path(__file__).parent
BUFFER_SLOTS = 31

CHECK = (
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-target", "spir64", "-fsyntax-only"),
    # This leaves out variables outside functions, unless they are constant.
    *("-Xclang", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_int64,+__opencl_c_generic_address_space"),
    *("-Wall", "-Wextra", "-Wimplicit-float-conversion", "-Wpre-c++17-compat", "-Werror"),
    *("-Wno-unknown-attributes", "-Wno-undefined-inline", "-Wno-unused-const-variable"),
)
BUILD = (
    *("-std=c++14", "-O0", "-g1", "-w", "-pipe", "-fPIC", "-ftrivial-auto-var-init=pattern"),
    *("-fsanitize=address,alignment,bounds,shift", "-fno-sanitize-recover=all"),
)

# Rules of Metal 3.1 that C++ for OpenCL does not have.
FORBIDDEN = {
    "lambdas need Metal 3.2": r"[=(,]\s*\[[&=]?\]\s*[({]",
    "Metal has no derived classes": r"\b(struct|class) \w+\s*:",
    "a pointer or reference needs an address space": (
        r"(?<!device )(?<!constant )(?<!thread )(?<!threadgroup )(?<![\w<>])"
        r"[A-Za-z_][\w<>]*[*&]( \w|[>)])"
    ),
}


class Parameter(NamedTuple):
    type: str
    name: str
    attribute: str
    slot: int | None


class Compiled(NamedTuple):
    path: Path
    kernels: dict[str, list[Parameter]]


def compile_metal(source):
    """Raises SyntaxError, as torch does when Metal's compiler refuses a source."""
    if not source.isascii():
        raise SyntaxError("torch hands the source to Metal as ASCII")
    code = re.sub(r"//.*", "", source)
    for rule, pattern in FORBIDDEN.items():
        if found := re.search(pattern, code):
            raise SyntaxError(f"{rule}: {found[0]}")
    declarations = re.findall(r"\bkernel void (\w+)\((.*?)\)\s*\{", code, re.DOTALL)
    kernels = {name: _parameters(text) for name, text in declarations}

    folder = Path(_workplace().name, hashlib.sha256(code.encode()).hexdigest()[:16])
    if not (folder / "shader.so").exists():
        folder.mkdir(exist_ok=True)
        (folder / "shader.metal").write_text(code)
        (folder / "shader.cpp").write_text(_for_host(code, kernels))
        ccache = ["ccache"] if shutil.which("ccache") else []
        check = [_clang(), *CHECK, f"-I{HERE}", "shader.metal"]
        _run(folder, check, [*ccache, COMPILER, *BUILD, f"-I{HERE}", "-c", "shader.cpp"])
        # The program that loads it has the sanitizers' libraries, which are slow to link.
        _run(folder, [COMPILER, "-shared", "-nostdlib", "shader.o", "-lgcc", "-o", "shader.so"])
    return Compiled(folder / "shader.so", kernels)


def _parameters(text):
    """A buffer without an attribute takes the first free slot."""
    parts = [
        re.fullmatch(r"\s*(.*?)\s*\b(\w+)\s*(?:\[\[(\w+)(?:\((\d+)\))?\]\])?\s*", part).groups()
        for part in text.split(",")
    ]
    taken = [int(slot) for *_, slot in parts if slot]
    parameters = []
    for kind, name, attribute, written_slot in parts:
        slot = None
        if attribute in (None, "buffer"):
            if not re.search(r"\b(device|constant)\b.*[*&]", kind):
                raise SyntaxError(f"{name} must point to device or constant memory")
            if not written_slot:
                taken.append(min(set(range(len(taken) + 1)) - set(taken)))
            slot = int(written_slot or taken[-1])
            if slot >= BUFFER_SLOTS or taken.count(slot) > 1:
                raise SyntaxError(f"{name} is at buffer({slot}), which is taken or out of range")
        parameters.append(Parameter(kind, name, attribute, slot))
    return parameters


def _for_host(code, kernels):
    """The source with its threadgroup arrays on the heap, and an entry point for each kernel."""
    code = re.sub(
        r"\bthreadgroup (\w+) (\w+)\[(.*?)\];",
        r"auto& \2 = *static_cast<\1(*)[\3]>(host->threadgroup_array(sizeof(\1[\3]), __LINE__));",
        code,
    )
    for name, parameters in kernels.items():
        arguments = ", ".join(map(_argument, parameters))
        code += (
            f'\nextern "C" void run_{name}(void* const* buffers, const Position& position) '
            f"{{ {name}({arguments}); }}\n"
        )
    return code


def _argument(parameter):
    if parameter.slot is None:
        return f"position.{parameter.attribute}"
    pointer = f"static_cast<{parameter.type.replace('&', '*')}>(buffers[{parameter.slot}])"
    return f"*{pointer}" if "&" in parameter.type else pointer


def _run(folder, *commands):
    """Runs the commands side by side, and reports the first of them that failed."""
    options = {"cwd": folder, "env": os.environ | {"CCACHE_NOHASHDIR": "1"}, "text": True}
    jobs = [subprocess.Popen(command, stderr=subprocess.PIPE, **options) for command in commands]
    reports = [job.communicate()[1] for job in jobs]
    for job, report in zip(jobs, reports, strict=True):
        if job.returncode:
            raise SyntaxError(report)


@functools.cache
def _clang():
    found = shutil.which("clang-19") or shutil.which("clang")
    assert found, "the Metal tests need clang; install the packages in tests/mps/apt.txt"
    return found


@functools.cache
def _workplace():
    return tempfile.TemporaryDirectory(prefix="metal-")
