"""The figures that follow from measurements, with the expected values worked out on paper."""

import dataclasses
import json
from xml.etree import ElementTree

import pytest
from bench.command import run

from bitlathe._bench import table
from bitlathe._bench.results import Cell, Results, Timing


def timing(family, microseconds, kernel="k"):
    return Timing(family, kernel, microseconds / 1e6, 0.05, 3, 1_000_000)


def cell(rows, bits, ours, *peers, declined=None):
    return Cell(1000, 1000, rows, bits, timing("bitlathe", ours), list(peers), declined or {})


RESULTS = Results(
    machine="Some $\\CPU$",
    threads=2,
    versions={},
    group_size=64,
    dtype="float32",
    exact=False,
    working_set=1 << 20,
    limits={"bytes_per_second": 2e10, "multiply_adds_per_second": 1e11},
    missing={"onnxruntime": "pip install it"},
    cells=[
        cell(1, 2, 100, timing("llama.cpp", 400), timing("ik_llama.cpp", 50)),
        cell(1, 3, 100, declined={"torch int4": "too odd"}),
        cell(1, 4, 800, timing("llama.cpp", 9000, "slow"), timing("llama.cpp", 6400, "fast")),
        cell(8, 4, 160, timing("torch", 480)),
    ],
)


def figures(record):
    return [record[name] for name in ("lead", "lead_without_ik", "share_of_limit")]


def test_leads_shares_and_geometric_means():
    data = json.loads(RESULTS.to_json())
    # Reading takes 50 us. The arithmetic takes 10 us a row, so it is the limit at 8 rows.
    assert [figures(cell["figures"]) for cell in data["cells"]] == [
        pytest.approx(row)
        for row in ([0.5, 4, 0.5], [None, None, 0.5], [8, 8, 1 / 16], [3, 3, 0.5])
    ]
    assert [mean["rows"] for mean in data["means"]] == [1, 8]
    assert figures(data["means"][0]) == pytest.approx([2, 32**0.5, 0.25])


@pytest.mark.parametrize("change", [{"exact": True}, {"limits": {}}])
def test_there_is_no_share_without_a_limit_that_applies(change):
    results = dataclasses.replace(RESULTS, **change)
    assert results.share(results.cells[0]) is None
    assert "of limit" not in table.render(results)


def test_the_table():
    text = table.render(RESULTS)
    rows = [[" ".join(c.split()) for c in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["2", "100", "5%", "k 50.0", "k 400", "", "0.50x", "4.00x", "50%"] in rows
    assert ["4", "800", "5%", "", "fast 6,400", "", "8.00x", "8.00x", "6%"] in rows
    assert ["geomean", "", "", "", "", "", "2.00x", "5.66x", "25%"] in rows
    assert "onnxruntime was not raced; pip install it" in text
    assert "torch int4 declined at 1000 x 1000: too odd" in text


def test_a_saved_run_gives_the_same_table_and_a_plot(tmp_path):
    saved, plot = tmp_path / "run.json", tmp_path / "run.svg"
    saved.write_text(RESULTS.to_json())
    assert Results.load(saved) == RESULTS
    assert run("--load", saved, "--plot", plot) == table.render(RESULTS) + "\n"
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")
    for label in ("1 row: 2.00x the fastest peer", "0.50x", "ik_llama.cpp", "limit"):
        assert label in plot.read_text()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "[]",
        lambda text: "3",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"ours"', '"mine"'),
        lambda text: text.replace('"seconds": 0.0001', '"seconds": 0.0000'),
        lambda text: json.dumps(json.loads(text) | {"cells": []}),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    path = tmp_path / "run.json"
    path.write_text(damage(RESULTS.to_json()))
    with pytest.raises(ValueError, match=r"run\.json is not a file that"):
        run("--load", path)
