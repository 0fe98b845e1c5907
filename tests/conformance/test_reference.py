import pytest
import torch

from bitlathe import _reference
from bitlathe._reference import ReferenceBackend
from bitlathe_core.testing import Conformance


class TestReference(Conformance):
    operations = ReferenceBackend.operations

    @pytest.fixture
    def backend(self):
        return ReferenceBackend()


class TestReferenceInHardConditions(Conformance):
    """Under autocast, with several tiles to each weight."""

    @pytest.fixture
    def backend(self, monkeypatch):
        monkeypatch.setattr(_reference, "TILE", 5000)
        monkeypatch.setattr(ReferenceBackend, "operations", self.operations)
        with torch.autocast("cpu"):
            yield ReferenceBackend()

    operations = ("linear", "embedding", "dequantize", "scaled_matmul")

    @classmethod
    def cases(cls, full=False):
        return super().cases(full)[::5]
