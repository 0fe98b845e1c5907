"""What a machine without the means is told."""

import subprocess
import sys

import pytest
import torch
from simt.program import COMPILER

import bitlathe_cuda
from bitlathe_core import LibraryNotFound
from bitlathe_core.errors import BackendAbsent
from bitlathe_cuda import _libraries
from bitlathe_cuda._backend import CudaBackend
from bitlathe_cuda._bindings import native


def test_importing_and_constructing_load_nothing():
    script = """
import torch
from pathlib import Path
before = set(Path("/proc/self/maps").read_text().split())
from bitlathe_cuda._backend import CudaBackend
CudaBackend()
new = set(Path("/proc/self/maps").read_text().split()) - before
assert not [it for it in new if "cuda" in it and ".so" in it or "nvidia" in it], new
assert not torch.cuda.is_initialized()

import bitlathe, bitlathe_cuda
status = next(it for it in bitlathe.backends() if it.name == "cuda")
assert status.state == ("ready" if bitlathe_cuda.is_available() else "absent"), status
assert status.reason in bitlathe_cuda.error_message(), status
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_a_torch_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert not bitlathe_cuda.is_available()
    assert "built without CUDA; install" in bitlathe_cuda.error_message()
    with pytest.raises(BackendAbsent, match="built without CUDA"):
        CudaBackend().probe()


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ([], "torch sees no NVIDIA GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"),
        ([70, 75], "a GPU of compute capability 7.5; it needs 8.0 or later"),
        ([75, 90], ""),
    ],
)
def test_it_takes_one_recent_gpu(machine, monkeypatch, gpus, message):
    made = machine(*((capability, 1, 1) for capability in gpus))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(_libraries, "driver", lambda: made.driver)
    assert bitlathe_cuda.error_message() == message
    assert bitlathe_cuda.is_available() == (not message)
    if not message:
        backend = CudaBackend()
        backend.probe()
        assert backend.details() == {
            "cuda:0": "stand-in 0, compute capability 7.5, too old",
            "cuda:1": "stand-in 1, compute capability 9.0, kernels built for sm_90",
        }
    assert not made.driver.retained, "asking took memory on a GPU"


def test_only_the_major_version_of_torch_will_do(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert _libraries.cublaslt().version.startswith("13.")
    monkeypatch.setattr(torch.version, "cuda", "14.0")
    with pytest.raises(LibraryNotFound, match=r"libcublasLt.so.13: rejected"):
        _libraries.cublaslt()


def test_a_missing_symbol_is_named(tmp_path, monkeypatch):
    symbols = set(native.CublasLt.symbols()) - {"cublasLtMatmulAlgoGetHeuristic"}
    source = "".join(f'extern "C" void {symbol}() {{}}' for symbol in symbols)
    command = [COMPILER, "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcublasLt.so.14"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("BITLATHE_CUDA_PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "14.0")  # of which there is no good copy
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "cublasLtMatmulAlgoGetHeuristic" in bitlathe_cuda.error_message()
