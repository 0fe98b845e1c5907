"""The scripts in benchmarks/ run, and their arithmetic is right."""

import math
import re

import pytest
import torch
from bench.scripts import load, output_of


def test_overheads():
    text = output_of("overheads", "--rounds", "1", "--imports", "1")
    assert re.match(r"import bitlathe after torch: \+[\d.]+ ms\n", text)
    assert text.count("over its kernel: ") == text.count("a declined override of ") == 2


def test_memory():
    text = output_of("memory", "--size", "1024", "--rows", "8")
    assert "its packed 0.56 MiB" in text  # 4.5 bits for each of 2**20 weights
    assert re.search(r"8 rows: [\d.]+ MiB of scratch", text)


def test_the_kl_divergence_is_from_the_reference_and_averaged_over_tokens():
    reference = torch.tensor([[0.5, 0.5], [0.2, 0.8]]).log()
    other = torch.tensor([[0.25, 0.75], [0.2, 0.8]]).log() + 3
    expected = (0.5 * math.log(2) + 0.5 * math.log(2 / 3)) / 2
    assert load("accuracy").mean_kl(reference, other) == pytest.approx(expected, rel=1e-5)


def test_there_is_enough_prose():
    text = load("accuracy").prose()
    assert len(text.split()) > 1024
    assert ">>>" not in text
