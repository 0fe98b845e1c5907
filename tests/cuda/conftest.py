import pytest
from cuda.stand_in import host
from cuda.stand_in.machine import HAS_GPU, MODELS, Machine

from bitlathe._backends import choice, registry

collect_ignore = [] if HAS_GPU else ["test_on_a_gpu.py"]


@pytest.fixture(scope="session")
def program():
    return host.build()


@pytest.fixture
def machine(monkeypatch, program):
    """Makes a Machine with GPUs of the given compute capabilities, or Models."""

    def make(*gpus, program=program):
        return Machine(monkeypatch, program, [MODELS.get(gpu, gpu) for gpu in gpus or [90]])

    return make


@pytest.fixture
def registered(program, monkeypatch):
    """Starts bitlathe's choice afresh. Without a GPU, it gives the Machine that takes its place."""
    yield from _register(monkeypatch, program)


@pytest.fixture(scope="module")
def lasting(program):
    """The same for a whole file, whose tests then share the self-tests."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield from _register(monkeypatch, program)


def _register(monkeypatch, program):
    monkeypatch.setattr(registry, "_registry", None)
    made = None if HAS_GPU else Machine(monkeypatch, program, [MODELS[90]])
    if made:
        made.register(monkeypatch)
    choice._chosen.clear()
    yield made
    choice._chosen.clear()
