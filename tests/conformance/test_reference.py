import pytest

from bitlathe._reference import ReferenceBackend
from bitlathe_core.testing import Conformance


class TestReference(Conformance):
    operations = ReferenceBackend.operations

    @pytest.fixture
    def backend(self):
        return ReferenceBackend()
