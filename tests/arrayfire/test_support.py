import pytest

from bitlathe_arrayfire import BackendType
from bitlathe_arrayfire._backend import ArrayFireBackend
from docs import support


@pytest.mark.parametrize("kind", [BackendType.cpu], indirect=True)
def test_the_support_tables_have_this_backends_answers(kind):
    backend = ArrayFireBackend()
    backend.probe()
    support.check({"": backend}, "cpu")
