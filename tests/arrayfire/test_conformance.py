import pytest
from arrayfire import helpers

from bitlathe_arrayfire import BackendType, _tiles
from bitlathe_arrayfire._backend import ArrayFireBackend
from bitlathe_core.testing import Conformance

# The unified library only forwards; test_weights.py and test_operators.py go through it.
BACKENDS = [kind for kind in helpers.kinds() if kind is not BackendType.unified]


@pytest.mark.parametrize("kind", BACKENDS, ids=helpers.label, indirect=True)
class TestArrayFire(Conformance):
    operations = ("linear", "matmul", "mul")

    @pytest.fixture
    def backend(self, kind, monkeypatch):
        monkeypatch.setattr(_tiles, "TILE_BYTES", 2**16)  # so that most weights have several tiles
        backend = ArrayFireBackend()
        backend.probe()
        return backend
