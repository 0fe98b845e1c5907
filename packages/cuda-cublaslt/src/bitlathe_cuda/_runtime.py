"""The loaded libraries, and what is kept for each GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import cache, lru_cache

import torch

from bitlathe_core import Library, LibraryNotFound
from bitlathe_core._torch_internals import current_cuda_stream
from bitlathe_core.errors import BackendAbsent
from bitlathe_cuda import _libraries
from bitlathe_cuda._bindings import native
from bitlathe_cuda._compiler import Compiler, Variant, target
from bitlathe_cuda._cublaslt import Plan, Product

MIN_CAPABILITY = 80
PLANS_KEPT = 256


def problems() -> Iterator[Exception]:
    """What keeps the backend from running, with the quickest checks first."""
    for check in (_check_gpus, _libraries.driver, _libraries.cublaslt, _libraries.nvrtc):
        try:
            check()
        except (BackendAbsent, LibraryNotFound) as error:
            yield error
        except ImportError as error:  # of our own module, which each later check needs too
            yield error
            return


def _check_gpus() -> None:
    if not torch.version.cuda:
        raise BackendAbsent(
            f"torch {torch.__version__} was built without CUDA; install a CUDA 12 or 13 build"
        )
    if not torch.cuda.is_available():
        raise BackendAbsent("torch sees no NVIDIA GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    driver = native.Driver.bind(_libraries.driver())
    devices = [native.Device(driver, ordinal) for ordinal in range(torch.cuda.device_count())]
    best = max(map(_capability, devices))
    if best < MIN_CAPABILITY:
        raise BackendAbsent(lacks_capability(best, MIN_CAPABILITY))


def _capability(device: native.Device) -> int:
    return 10 * device.major() + device.minor()


def lacks_capability(present: int, needed: int) -> str:
    return f"a GPU of compute capability {present / 10}; it needs {needed / 10} or later"


class Runtime:
    def __init__(self, driver: Library, cublaslt: Library, compiler: Compiler) -> None:
        self.driver = native.Driver.bind(driver)
        self.cublaslt = native.CublasLt.bind(cublaslt)
        self.compiler = compiler
        self._gpus: dict[int, Gpu] = {}
        self._lock = threading.Lock()

    def gpu(self, ordinal: int) -> Gpu:
        with self._lock:
            if ordinal not in self._gpus:
                self._gpus[ordinal] = Gpu(self, ordinal)
            return self._gpus[ordinal]


class Gpu:
    def __init__(self, runtime: Runtime, ordinal: int) -> None:
        self.ordinal = ordinal
        self._device = device = native.Device(runtime.driver, ordinal)
        self._handle = native.Handle(runtime.cublaslt, device)
        self._compiler = runtime.compiler
        self.name = device.name()
        self.capability = _capability(device)
        """90 for 9.0."""
        self.multiprocessors = device.multiprocessors()
        self.shared_bytes = device.shared_bytes()
        """The most that one block may have."""
        self.target = target(self.capability, runtime.compiler.architectures)
        self.cublaslt_version = runtime.cublaslt.version()
        self.function: Callable[[Variant], native.Function] = cache(self._load)
        self.plan: Callable[[Product], Plan | None] = lru_cache(PLANS_KEPT)(self._plan)

    def stream(self) -> int:
        return current_cuda_stream(self.ordinal)

    def new_graph(self) -> native.Graph:
        return native.Graph(self._device)

    def _load(self, variant: Variant) -> native.Function:
        assert self.target, "the backend refuses this GPU"
        image = self._compiler.image(variant, self.target)
        return native.Function(self._device, image, variant.kernel)

    def _plan(self, product: Product) -> Plan | None:
        workspace_limit = (32 if self.capability >= 90 else 4) << 20  # as NVIDIA recommends
        plan = native.Plan(self._handle, product.column_major(), workspace_limit)
        return Plan(plan, self.stream) if plan.found else None
