"""csrc/abi.h says what NVIDIA's own headers say."""

import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path

from simt.program import COMPILER

ABI = (Path(__file__).parents[2] / "packages/cuda-cublaslt/csrc/abi.h").read_text()
WHEELS = ("nvidia-cublas", *(f"nvidia-cuda-{it}" for it in ("nvrtc", "runtime", "crt", "cccl")))

PRELUDE = """
#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

// Whether two types are passed alike. What a handle points to does not matter.
template <class A, class B>
constexpr bool alike() {
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    using To = std::remove_pointer_t<A>;
    if constexpr (std::is_class_v<To>) return std::is_class_v<std::remove_pointer_t<B>>;
    else return alike<To, std::remove_pointer_t<B>>();
  } else if constexpr (std::is_enum_v<A> && std::is_enum_v<B>) {
    return sizeof(A) == sizeof(B);
  } else {
    return std::is_same_v<A, B>;
  }
}
template <class R, class... A, class S, class... B>
constexpr bool alike(R (*)(A...), S (*)(B...)) { return alike<R, S>() && (alike<A, B>() && ...); }
"""


def compare(abi):
    """Returns the compiler's complaints."""
    ours = re.sub(r"#.*", "", abi).replace('extern "C"', "namespace ours")
    ours = ours.replace("Opaque_t*", "Opaque*")  # NVIDIA's are typedefs, not structs
    constants = re.findall(r"\b([A-Z][A-Z0-9_]+) = \d+", abi)
    functions = re.findall(r"\b((?:cu|nvrtc)\w+)\(", abi)
    assert len(constants) > 50
    assert len(functions) > 35
    checks = [f"int(ours::{it}) == int(::{it})" for it in constants]
    checks += [f"alike(ours::{it}, ::{it})" for it in functions]
    result = "cublasLtMatmulHeuristicResult_t"
    checks += [f"sizeof(ours::{it}) == sizeof(::{it})" for it in (result, "cublasLtMatmulAlgo_t")]
    checks += [
        f"offsetof(ours::{result}, {it}) == offsetof(::{result}, {it})"
        for it in ("algo", "workspaceSize", "state")
    ]
    node = "CUDA_KERNEL_NODE_PARAMS_v2"
    checks += [f"sizeof(ours::{node}) == sizeof(::{node})"]
    checks += [
        f"offsetof(ours::{node}, {it}) == offsetof(::{node}, {it})"
        for it in ("func", "gridDimX", "blockDimX", "sharedMemBytes", "kernelParams", "kern", "ctx")
    ]
    source = PRELUDE + ours + "".join(f'static_assert({it}, "{it}");\n' for it in checks)
    folders = [f"-I{distribution(it).locate_file('nvidia/cu13/include')}" for it in WHEELS]
    command = [COMPILER, "-std=c++20", "-fsyntax-only", "-xc++", *folders, "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_every_declaration_matches():
    assert compare(ABI) == ""


def test_a_wrong_constant_and_a_wrong_parameter_are_noticed():
    wrong = ABI.replace("CUDA_R_16BF = 14", "CUDA_R_16BF = 15").replace(
        "int64_t pitch", "int pitch"
    )
    complaints = compare(wrong)
    assert "CUDA_R_16BF" in complaints
    assert "cublasLtMatrixLayoutCreate" in complaints
