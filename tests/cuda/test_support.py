from cuda.stand_in.machine import MODELS, Machine

from docs import support


def test_the_support_tables_have_this_backends_answers(monkeypatch):
    generations = {"on 8.0": 80, "on 8.9": 89, "on 10.0": 100}
    backends = {
        name: Machine(monkeypatch, None, [MODELS[capability]]).backend  # no kernel will run
        for name, capability in generations.items()
    }
    support.check(backends, "cpu")
