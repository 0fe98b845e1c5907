"""The shipped backend on stand-in GPUs. Its tensors are on the CPU."""

import pytest
import torch
from cuda.stand_in import host
from cuda.stand_in.calls import Memory
from cuda.stand_in.cublaslt import FakeCublasLt
from cuda.stand_in.driver import FakeCompiler, FakeDriver, Model, stream_of
from cuda.stand_in.graphs import Graphs
from packaging.version import Version

from bitlathe._backends.registry import registry
from bitlathe._families import guard
from bitlathe_core.testing import Conformance
from bitlathe_cuda import _libraries
from bitlathe_cuda._backend import CudaBackend
from bitlathe_cuda._runtime import Runtime

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# A CUDA 12 build of torch may bring a cuBLASLt that cannot apply a scale for each row.
HAS_ROW_SCALES = Version(_libraries.cublaslt().version) >= Version("12.9")

# Real limits, but mostly so few multiprocessors that small weights get the blocks of large ones.
MODELS = {
    80: Model(80, 3, 163 << 10),
    86: Model(86, 1, 99 << 10),
    89: Model(89, 2, 99 << 10),
    90: Model(90, 1, 227 << 10),
    100: Model(100, 148, 227 << 10),
    120: Model(120, 5, 99 << 10),
}


class Machine:
    def __init__(self, monkeypatch, program, models):
        memory = Memory()
        self.driver = FakeDriver(models, program, memory)
        self.cublaslt = FakeCublasLt(_libraries.cublaslt(), self.driver)
        self.backend = CudaBackend()
        self.backend.runtime = Runtime(self.driver, self.cublaslt, FakeCompiler())
        self.current_device = self.current_stream = 0

        def stream(ordinal):
            return stream_of(ordinal, self.current_stream)

        monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: memory.data_ptr(tensor))
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", stream, raising=False)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: self.current_device)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(models))

    def register(self, monkeypatch):
        """Takes the place of the installed backend, with the CPU's tensors, and with graphs."""
        entries = registry().entries
        entries["cuda"].backend, self.backend.devices = self.backend, ("cpu",)
        del entries["cpu"]  # it could not take a GPU's tensors
        self.graphs = Graphs(monkeypatch, self)
        monkeypatch.setattr(guard, "_BY_VALUE", (*guard._BY_VALUE, torch.Tensor.data_ptr))  # ours

    def check(self, case):
        """Runs a case of the conformance suite, which may not be refused."""
        Conformance().test_case(self.backend, case)


def install():
    """For a process of `bitlathe verify`."""
    patch = pytest.MonkeyPatch()
    Machine(patch, host.build(), [MODELS[90]]).register(patch)
