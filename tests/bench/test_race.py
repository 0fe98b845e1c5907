"""The rules of a race, on a clock that only the entrants move."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from bitlathe._bench import race
from bitlathe._bench.entrant import Declined, Entrant, Peer, Problem
from bitlathe._bench.run import heats

N = 70
TILE = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
X = torch.randn(3, 32, generator=torch.Generator().manual_seed(1))
Y = X @ torch.cat([TILE, TILE])[:N].T


@pytest.fixture
def track(monkeypatch):
    track = SimpleNamespace(now=0.0, log=[])
    clock = SimpleNamespace(perf_counter=lambda: track.now, sleep=lambda seconds: None)
    monkeypatch.setattr(race, "time", clock)

    def runner(name, seconds, copies=1, output=Y, products=1):
        def call(copy):
            track.now += seconds
            track.log.append((name, copy))
            return output

        calls = [partial(call, copy) for copy in range(copies)]
        return race.Runner(Entrant(lambda x: calls, TILE, 1, 0.05, products), X, N)

    track.runner = runner
    return track


def test_entrants_take_turns_and_get_their_own_time_for_one_product(track):
    runners = [track.runner("a", 0.02), track.runner("b", 0.06, products=2)]
    track.log.clear()
    race.race(runners, seconds=0)
    assert [name for name, _ in track.log] == ["a", "b"] * 3
    assert [runner.seconds for runner in runners] == pytest.approx([0.02, 0.03])


def test_rounds_grow_with_the_budget(track):
    runners = [track.runner(name, 1 / 8) for name in "ab"]
    race.race(runners, seconds=1)
    assert [len(runner.samples) for runner in runners] == [8, 8]


def test_no_copy_is_read_again_before_all_the_others(track):
    runner = track.runner("a", 0.004, copies=7)
    track.log.clear()
    race.race([runner], seconds=0)
    assert len(track.log) > 7
    assert [copy for _, copy in track.log] == [i % 7 for i in range(len(track.log))]
    assert runner.seconds == pytest.approx(0.004)


def test_a_slow_call_needs_no_more_copies(track):
    race.race([track.runner("a", 0.5, copies=7)], seconds=0)
    assert {copy for _, copy in track.log} == {0}


def test_the_median_ignores_a_stall(track):
    runner = track.runner("a", 1)
    runner.samples = [2, 100, 1, 3, 2]
    assert (runner.seconds, runner.spread) == (2, 0.5)


@pytest.mark.parametrize(
    "output",
    [Y * 0, Y * torch.nan, -Y, Y.T, torch.cat([Y[:, :64], Y[:, 64:] * 0], 1), Y[:1].expand(3, N)],
)
def test_a_wrong_output_is_not_timed(track, output):
    with pytest.raises(Declined, match="wrong output"):
        track.runner("a", 1, output=output)


def test_copies_fill_the_working_set():
    problem = Problem(8, 8, 64, torch.device("cpu"), working_set=1000)
    assert [problem.copies(size) for size in (300, 500, 5000)] == [4, 2, 1]


@pytest.mark.parametrize(
    ("k", "ours", "theirs"), [(512, 64, 64), (512, 16, 32), (512, None, 128), (96, 64, 32)]
)
def test_a_peer_gets_the_nearest_group(k, ours, theirs):
    assert Problem(8, k, ours, torch.device("cpu"), 1).nearest_group([32, 64, 128]) == theirs


def test_widths_that_share_a_peer_share_a_heat():
    one, two, four = (Peer("p", str(w), w, id) for w in ([1], [1, 2], [4]))
    assert heats([4, 3, 2, 1], [one, two, four]) == [([1, 2], [one, two]), ([3], []), ([4], [four])]
