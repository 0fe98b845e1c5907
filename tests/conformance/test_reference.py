import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bitlathe._backends import reference
from bitlathe._backends.reference import ReferenceBackend
from bitlathe_core.contract import LinearCall
from bitlathe_core.format import WeightInfo
from bitlathe_core.testing import Conformance
from bitlathe_core.testing._weight_cases import LinearCase


class TestReference(Conformance):
    operations = ReferenceBackend.operations
    format_additions = ReferenceBackend.format_additions

    @pytest.fixture
    def backend(self):
        return ReferenceBackend()

    @classmethod
    def cases(cls, full=False):
        """It has one `linear` for every width and number of rows."""
        cases = enumerate(super().cases(full))
        return [case for i, case in cases if full or i % 5 == 1 or not isinstance(case, LinearCase)]


class TestReferenceInHardConditions(Conformance):
    """Under autocast, with several tiles to each weight."""

    operations = ("linear", "embedding", "dequantize", "scaled_matmul")

    @pytest.fixture
    def backend(self, monkeypatch):
        monkeypatch.setattr(reference, "TILE", 5000)
        monkeypatch.setattr(ReferenceBackend, "operations", self.operations)
        with torch.autocast("cpu"):
            yield ReferenceBackend()

    @classmethod
    def cases(cls, full=False):
        return super().cases(full)[::5]


class Products(TorchDispatchMode):
    """Records the right-hand side of each matrix product."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            self.seen.append(args[1])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("precision", "dtype"), [("highest", torch.float32), ("medium", torch.float64)]
)
def test_exact_products_are_tiled_and_beyond_torchs_precision_setting(precision, dtype):
    info, x = WeightInfo(4096, 4096, 8, None, torch.float16), torch.ones(1, 4096, device="meta")
    parts = x.new_empty(4096, 4096, dtype=torch.uint8), x.T.half(), x.T.half()
    kernel = ReferenceBackend().select(LinearCall(x.device, x.dtype, 1, info, exact=True))
    torch.set_float32_matmul_precision(precision)
    try:
        with Products() as products:
            kernel.run(x, parts, None)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert {(tile.dtype, tile.numel()) for tile in products.seen} == {(dtype, 2**20)}
