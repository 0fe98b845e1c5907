"""Packed weights share slabs of memory, and none may suffer from what becomes of another."""

import gc
import random
import sys

import pytest
import torch

from bitlathe_cpu import _memory


def test_a_buffer_keeps_its_bytes_while_others_come_and_go(monkeypatch):
    monkeypatch.setattr(_memory, "_SLABS", _memory._Slabs())
    monkeypatch.setattr(_memory, "_SLAB_BYTES", 1 << 20)
    rng, held = random.Random(0), {}
    for value in range(1, 60):
        size = rng.choice([1, 5000, 131_072, 300_001, 1 << 20, 3_000_000])
        whole = _memory.new_bytes(size).fill_(value)
        assert whole.untyped_storage().nbytes() == size
        held[value] = whole.detach()[:]  # only the storage lives on
        del whole
        if rng.random() < 0.4:
            del held[rng.choice(list(held))]
    gc.collect(0)
    assert all((buffer == value).all() for value, buffer in held.items())


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch allocates them")
def test_a_dropped_buffers_pages_go_back_although_its_slab_lives(monkeypatch):
    monkeypatch.setattr(_memory, "_SLABS", _memory._Slabs())
    first, second = (_memory.new_bytes(1 << 20).fill_(7) for _ in range(2))
    slab = torch.frombuffer(_memory._SLABS._slab, dtype=torch.uint8)
    assert slab[: 2 << 20].all()
    del first
    assert not slab[: 1 << 20].any()  # the system gives zeros in their place
    assert second.all()
