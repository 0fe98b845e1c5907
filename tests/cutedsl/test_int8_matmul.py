"""The override of `torch._weight_int8pack_mm`."""

import numpy as np
import pytest
import torch
from cutedsl.helpers import DEVICE

import bitlathe
import bitlathe_cutedsl
from bitlathe_cutedsl import _runtime


@pytest.fixture
def launches(monkeypatch):
    real, seen = _runtime.launch, []
    with bitlathe.enable_overrides("cutedsl"):
        monkeypatch.setattr(_runtime, "launch", lambda *call: seen.append(real(*call)))
        yield seen


def operands(rows=1, n=6, k=64, dtype=torch.float32):
    """Small integers, so that float32 holds every sum. The first codes are the extremes."""
    generator = torch.Generator().manual_seed(k)
    x = torch.randint(-8, 9, (rows, k), generator=generator).to(dtype)
    weight = torch.randint(-128, 128, (n, k), generator=generator).to(torch.int8)
    weight[:, :4] = torch.tensor([-128, 127, -1, 0])
    scales = (torch.randint(-7, 8, (n,), generator=generator) / 64).to(dtype)
    return x.to(DEVICE), weight.to(DEVICE), scales.to(DEVICE)


@pytest.mark.parametrize(
    ("rows", "n", "k", "dtype"),
    [
        (1, 6, 4128, torch.float32),
        (2, 33, 48, torch.float16),
        (7, 5, 131, torch.bfloat16),
        (19, 16, 256, torch.bfloat16),
    ],
)
def test_is_exact(launches, rows, n, k, dtype):
    given = operands(rows, n, k, dtype)
    x, weight, scales = (tensor.cpu().double().numpy() for tensor in given)
    expected = torch.from_numpy(np.einsum("mk,nk,n->mn", x, weight, scales)).to(dtype)
    torch.testing.assert_close(torch._weight_int8pack_mm(*given).cpu(), expected, atol=0, rtol=0)
    assert len(launches) == 1


def outcome(arguments):
    try:
        return torch._weight_int8pack_mm(*arguments).tolist()
    except (RuntimeError, IndexError) as error:
        return str(error)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, w, s: (x[0], w, s),
        lambda x, w, s: (x[:0], w, s),
        lambda x, w, s: (x[:, :32], w, s),
        lambda x, w, s: (x.repeat(2, 2)[:, :64], w, s),
        lambda x, w, s: (x, w.view(torch.uint8), s),
        lambda x, w, s: (x, w, s[:-1]),
        lambda x, w, s: (x, w, s[0]),
        lambda x, w, s: (x.double(), w, s.double()),
    ],
)
def test_other_calls_get_torchs_own_result_or_error(launches, change):
    arguments = change(*operands())
    overridden = outcome(arguments)
    bitlathe_cutedsl.deregister_op_overrides()
    assert overridden == outcome(arguments)
    assert not launches


def test_deregistering_gives_the_operator_back(launches):
    ours = outcome(operands())
    bitlathe_cutedsl.deregister_op_overrides()
    assert outcome(operands()) == ours
    assert len(launches) == 1
