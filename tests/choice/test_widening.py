"""A backend that knows only format 1 gets every weight as format 1."""

import warnings

import pytest
import torch
from weights.encoded import KINDS, encoded_tensors
from weights.oracle import error

import bitlathe
from bitlathe.nn._state import Header, from_tensors

STRICT = """
operations = ("linear", "embedding", "dequantize")

def refuse(self, call):
    n, k, bits, group_size, scale_dtype = call.weight
"""
WIDENED = {"symmetric": 4, "fp4": 5, "two-level": 5, "two-level table": 8, "quantiles": 8}


@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_the_same_values_and_the_weight_saves_as_it_came(site, kind):
    site.install("old", STRICT)
    tensors, expected = encoded_tensors(kind, (9, 200))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weight = from_tensors("w", Header.read("w", tensors["w"]), tensors)
    is_exact = kind != "quantiles"
    assert ["relative error of 0." in str(it.message) for it in caught] == [True] * (not is_exact)

    x, allowed = torch.randn(3, 200), 1e-5 if is_exact else 5e-3
    assert error(bitlathe.linear(x, weight), x.double() @ expected.T) < allowed
    assert error(weight.dequantize(), expected) < allowed
    last = site.backend("old").ran[-1]
    assert (last.operation, last.weight.bits) == ("dequantize", WIDENED[kind])
    assert "widened to format 1" in bitlathe.explain(bitlathe.linear, x, weight).kernel
    for name, stored in zip(("codes", "scales", "offsets"), weight._stored(), strict=True):
        assert torch.equal(stored, tensors[f"w.{name}"])
    with bitlathe.use("reference"):
        assert error(bitlathe.linear(x, weight), x.double() @ expected.T) < 1e-5


def test_a_backend_gets_what_it_declares_and_no_more(site):
    site.install("tables", "format_additions = ('table',)")
    for kind, additions in (("fp4", {"table"}), ("two-level table", set())):
        tensors, expected = encoded_tensors(kind, (9, 200))
        weight = from_tensors("w", Header.read("w", tensors["w"]), tensors)
        assert error(bitlathe.linear(torch.eye(200), weight), expected.T) < 1e-5
        assert site.backend("tables").ran[-1].weight.encoding.additions == additions
