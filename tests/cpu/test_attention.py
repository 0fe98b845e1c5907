"""How attention is shared among more threads than a test can time."""

import pytest

from bitlathe_cpu._bindings import native


@pytest.mark.parametrize("threads", [16, 64])
@pytest.mark.parametrize(("heads", "group"), [(2, 4), (2, 8), (1, 8), (8, 4)])
def test_every_thread_gets_work(threads, heads, group):
    def tasks(past, tokens):
        return native.attention_tasks(heads, group, past, tokens, threads)

    assert tasks(100, 1) >= min(threads, heads * group)
    assert tasks(4000, 1) >= threads
    assert tasks(0, 512) >= 2.5 * threads


def test_one_thread_splits_nothing():
    assert native.attention_tasks(2, 4, 4000, 1, 1) == 2
