"""Lays out a stand-in CANN installation. It imports no torch: that needs the installation first."""

import ctypes
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "c++")

# torch_npu links these, or looks for them. All their functions are in the first.
LIBRARIES = (
    *("ascendcl", "opapi", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel"),
)

# Settings and bookkeeping, which have no effect on a result.
IGNORED = """
    aclInit aclFinalize aclAppLog aclrtResetDevice aclrtDestroyStream aclrtDestroyStreamForce
    aclrtDestroyEvent aclrtResetEvent aclrtSetDeviceSatMode aclrtSetOpExecuteTimeOut
    aclrtSetOpWaitTimeout aclrtSetStreamFailureMode aclrtSetStreamOverflowSwitch aclSetCompileopt
    aclrtCtxSetSysParamOpt aclrtSetSysParamOpt MsprofRegisterCallback
""".split()  # noqa: SIM905

# Each aclnn operator that operators.py computes, and how many arguments it takes.
OPERATORS = {
    name: parameters.count(":")
    for name, parameters in re.findall(
        r"^def (aclnn\w+)\((.*?)\):", (HERE / "operators.py").read_text(), re.M | re.S
    )
}


def install(root):
    """Builds the installation, and returns the variables that CANN's set_env.sh would set."""
    for folder in ("lib64", "opp", "runtime", "compiler/bin"):
        (root / folder).mkdir(parents=True)
    shutil.copytree(HERE / "include", root / f"{platform.machine()}-linux/asc/include")
    _build_libraries(root / "lib64")

    compiler = root / "compiler/bin/bisheng"
    settings = [f"STAND_IN_LIBRARIES={root / 'lib64'}", f"PYTHONPATH={HERE.parents[1]}"]
    command = ["env", *settings, sys.executable, "-m", "ascend.stand_in.bisheng"]
    compiler.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    compiler.chmod(0o755)

    paths = [str(root / "lib64"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {
        "ASCEND_HOME_PATH": str(root),
        "ASCEND_OPP_PATH": str(root / "opp"),
        "LD_LIBRARY_PATH": os.pathsep.join(paths),
    }


def load(root):
    """For the process that built it, which has already read LD_LIBRARY_PATH."""
    for name in LIBRARIES:
        ctypes.CDLL(str(root / "lib64" / f"lib{name}.so"))


def _build_libraries(folder):
    package = Path(importlib.util.find_spec("torch_npu").origin).parent
    launcher = ["ccache"] if shutil.which("ccache") else []
    flags = ["-std=c++17", "-O1", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    flags += ["-isystem", package / "include"]
    _run([*launcher, COMPILER, *flags, "-c", HERE / "acl.cpp", "-o", "acl.o"], folder)

    defined = _run(["nm", "--defined-only", "acl.o"], folder).split()
    imports = _run(["nm", "-D", "-u", *(package / "lib").glob("lib[tn]*.so")], folder)
    linked = set(re.findall(r" ((?:acl|rt|Msprof)\w+)$", imports, re.M))
    (folder / "rest.c").write_text(_generated(sorted(linked - {*defined, *IGNORED})))
    _run([*launcher, COMPILER, "-x", "c", "-fPIC", "-c", "rest.c"], folder)

    first, *others = (f"lib{name}.so" for name in LIBRARIES)
    _run([COMPILER, "-shared", "acl.o", "rest.o", f"-Wl,-soname,{first}", "-o", first], folder)
    for name in others:
        needs_first = ["-Wl,--no-as-needed", first]
        _run([COMPILER, "-shared", *needs_first, f"-Wl,-soname,{name}", "-o", name], folder)


def _generated(missing):
    """C source. A function that torch_npu links, and that nothing stands in for, is an error."""
    lines = [
        "typedef unsigned long U;",
        "int stand_in_plan(const char*, const U*, void*, void*), stand_in_execute(U, void*);",
        "void stand_in_fail(int, const char*);",
        *(f"int {name}() {{ return 0; }}" for name in IGNORED),
        *(
            f'int {name}() {{ stand_in_fail(200006, "no stand-in for {name}"); return 200006; }}'
            for name in missing
        ),
    ]
    for name, count in OPERATORS.items():
        names = [f"a{index}" for index in range(count)]
        lines += [
            f"int {name}GetWorkspaceSize(U {', U '.join(names)}, void* size, void* plan) {{",
            f'  return stand_in_plan("{name}", (U[]){{{", ".join(names)}}}, size, plan); }}',
            f"int {name}(void* workspace, U size, U plan, void* stream) {{",
            "  return stand_in_execute(plan, stream); }",
        ]
    return "\n".join(lines)


def _run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout
