import pytest


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    """The first guesses of the costs stand, so that no test depends on the machine's load."""
    monkeypatch.setattr("bitlathe._engine.speculation.speculator.Speculator.timed", lambda *_: None)


@pytest.fixture
def drafted_logits(monkeypatch):
    from bitlathe._engine.speculation import drafters

    seen, likeliest = [], drafters._likeliest
    monkeypatch.setattr(drafters, "_likeliest", lambda it: seen.append(it.copy()) or likeliest(it))
    return seen
