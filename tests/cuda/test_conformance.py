"""The conformance suite: on the GPU if there is one, and otherwise on the stand-ins."""

import zlib

import pytest
import torch
from cuda.stand_in.machine import HAS_GPU, HAS_ROW_SCALES, MODELS

from bitlathe_core.contract import ScaledMatmulCall
from bitlathe_core.testing import Conformance
from bitlathe_cuda._backend import CudaBackend


class TestCuda(Conformance):
    device = "cuda" if HAS_GPU else "cpu"
    operations = ("linear", "embedding", "dequantize", "matmul", "scaled_matmul", "decode")
    format_additions = ("table", "two-level")

    @pytest.fixture
    def backend(self, request, machine):
        if HAS_GPU:
            major, minor = torch.cuda.get_device_capability()
            self.capability = 10 * major + minor
            return CudaBackend()
        # Each case gets one of the GPUs, and one of the two orders of threads.
        turn = zlib.crc32(request.node.name.encode())
        self.capability = list(MODELS)[turn // 2 % len(MODELS)]
        made = machine(self.capability)
        made.driver.backwards = turn % 2
        return made.backend

    def may_refuse(self, call):
        return beyond_limits(call, self.capability)


def beyond_limits(call, capability):
    if not isinstance(call, ScaledMatmulCall):
        return False
    if call.scheme == "int8":
        return call.k % 4 or call.n % 4
    if call.scheme == "fp8":
        return capability < 89 or call.k % 16 or call.n % 16
    return capability < 100 or call.k % 32 or call.n % 16


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_every_scaled_case_on_each_generation(machine, capability):
    class Scaled(Conformance):
        operations = ("scaled_matmul",)

        def may_refuse(self, call):
            return beyond_limits(call, capability)

    made = machine(capability)
    for case in Scaled.cases():
        Scaled().test_case(made.backend, case)
    modes = {product.op.mode_a for product in made.cublaslt.products}
    on_hopper = {0, 3} if HAS_ROW_SCALES else {0}
    assert modes == {80: {0}, 89: {0}, 90: on_hopper}.get(capability, {0, 1, 2})
