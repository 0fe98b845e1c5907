import pytest
import torch

from bitlathe_ascend._backend import AscendBackend
from bitlathe_core.testing import Conformance


@pytest.mark.simt
class TestSimt(Conformance):
    device = "npu"
    operations = ("linear", "embedding", "dequantize", "mul")

    @pytest.fixture
    def backend(self):
        backend = AscendBackend()
        backend.probe()
        return backend

    def may_refuse(self, call):
        return call.dtype == torch.float64


class LinearOnly(AscendBackend):
    operations = ("linear",)


class TestWithoutSimt(Conformance):
    """The 950 has CANN's weight-quantized matmul too, so this runs on any chip."""

    device = "npu"
    operations = ("linear",)

    @pytest.fixture
    def backend(self):
        backend = LinearOnly("Ascend910B4")
        backend.probe()
        return backend

    def may_refuse(self, call):
        weight = call.weight
        return (
            call.exact
            or call.dtype == torch.float32
            or (call.dtype == torch.float16 and weight.scale_dtype != torch.float16)
            or weight.k < 8
            or (weight.group_size in (16, 48) and weight.group_size < weight.k)
        )
