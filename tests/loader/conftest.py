import itertools

import pytest

_numbers = itertools.count()


@pytest.fixture
def name():
    """A library name of this test's own, since what a test loads stays in the process."""
    return f"sample{next(_numbers)}x"


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for variable in ("SAMPLE_PATH", "CONDA_PREFIX", "DYLD_LIBRARY_PATH"):
        monkeypatch.delenv(variable, raising=False)
