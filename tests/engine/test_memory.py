"""Running short slows or refuses one request. It never fails another."""

import gc

import pytest
import torch
from decoder.twins import WITH_STATE
from engine.driving import Alone, add, ask, drain, error_from_twin, text, twins

from bitlathe._base import memory
from bitlathe._engine.scheduler import Scheduler

PAGE_BYTES = 2 * 2 * 2 * 64 * (16 * 2 + 4)
"""Of the Llama: layers, heads, keys and values, positions, and a vector with its scale."""


def test_many_long_prompts_stay_within_the_budget():
    model = twins("Llama")[0]
    scheduler = Scheduler(model, cache_size=16 * PAGE_BYTES)
    assert scheduler.stats().cache_tokens == 15 * 64
    sequences = [add(scheduler, text(300, seed), 100) for seed in range(16)]
    while scheduler.is_busy:
        scheduler.step()
        assert scheduler.stats().cache_used_bytes <= 16 * PAGE_BYTES
    assert [len(it.tokens) for it in sequences] == [100] * 16
    for sequence in sequences[-2:]:
        Alone(model).assert_same_bits(sequence)


@pytest.mark.parametrize("family", ["Llama", *WITH_STATE])
def test_answers_that_outgrow_the_cache_together_take_turns(family):
    model = twins(family)[0]
    size = Scheduler(model).models.runner.bytes_for(400)
    scheduler, alone = Scheduler(model, cache_size=size, draft="none"), Alone(model)
    sequences = [add(scheduler, text(5, seed), 200) for seed in range(4)]
    drain(scheduler)
    assert scheduler.stats().preemptions
    for sequence in sequences:
        alone.assert_same_bits(sequence)


def test_the_smallest_cache_has_room_to_go_on_from_a_draft():
    model = twins("Lfm2")[0]
    sizes = range(Scheduler(model).models.runner.bytes_for(128), 1 << 16, 1 << 12)
    schedulers, alone = (Scheduler(model, cache_size=size) for size in sizes), Alone(model)
    scheduler = next(it for it in schedulers if it.stats().cache_tokens)
    truth = alone(text(9), 8).tokens
    first = ask(scheduler, text(9), 8, drafter=lambda at: truth[at:])
    later = ask(scheduler, text(9) + truth + [5])
    assert (first.accepted_tokens, later.cached_tokens) == (6, 16)
    alone.assert_same_bits(later)


def test_kept_prefixes_give_way_when_the_machine_is_short(monkeypatch):
    scheduler = Scheduler(twins("Llama")[0], cache_size=1 << 30)
    monkeypatch.setattr("bitlathe._engine.pool.free_bytes", lambda device: 0)
    for seed in range(12):
        ask(scheduler, text(900, seed))
    assert scheduler.stats().cache_used_bytes <= 1 << 20
    assert [ask(scheduler, text(900, seed)).cached_tokens for seed in (11, 0)] == [899, 0]


def too_much(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def test_kept_prefixes_give_way_to_a_steps_own_work(monkeypatch):
    scheduler = Scheduler(twins("Llama")[0])
    ask(scheduler, text(200))
    plan = scheduler.models.runner.plan

    def run(x, step, run=plan.run):
        return too_much() if scheduler.stats().cache_used_bytes > 3 * PAGE_BYTES else run(x, step)

    with monkeypatch.context() as patch:
        patch.setattr(plan, "run", run)
        fitting, refused = ask(scheduler, text(9, 1)), add(scheduler, text(300))
        drain(scheduler)
    assert (len(fitting.tokens), len(refused.errors)) == (6, 1)


def test_a_drafter_that_is_short_of_memory_only_stops_guessing(monkeypatch):
    model = twins("Llama")[0]
    monkeypatch.setattr("bitlathe._engine.speculation.drafters.SmallModel.guess", too_much)
    Alone(model).assert_same_bits(ask(Scheduler(model, draft=model), text(9)))


def test_a_cache_that_cannot_be_copied_is_not_kept(monkeypatch):
    scheduler = Scheduler(twins("Llama")[1])
    monkeypatch.setattr(torch.Tensor, "clone", too_much)
    assert [ask(scheduler, text(70)).cached_tokens for _ in range(2)] == [0, 0]


def test_kept_prefixes_use_all_that_is_spare():
    scheduler = Scheduler(twins("Llama")[0], cache_size=1 << 26)
    for seed in range(36):
        ask(scheduler, text(1000, seed), 1)
    assert ask(scheduler, text(1000, 0), 1).cached_tokens == 999


def test_only_the_prompt_that_cannot_fit_is_refused():
    scheduler = Scheduler(twins("Llama")[0], cache_size=4 * PAGE_BYTES)
    short, long = add(scheduler, text(9), 30), add(scheduler, text(500))
    drain(scheduler)
    assert (len(short.tokens), short.errors) == (30, [])
    assert "500 tokens need 165.9 kB, and the cache has 73.7 kB" in str(long.errors[0])


def test_an_answer_ends_by_length_where_the_cache_does():
    sequence = ask(Scheduler(twins("Llama")[0], cache_size=3 * PAGE_BYTES), text(9), 1000)
    assert (len(sequence.tokens), sequence.finish) == (128 - 9, "length")


def test_sliding_layers_free_what_nobody_can_return_to():
    scheduler, peak = Scheduler(twins("Mistral")[0], draft="none"), 0
    add(scheduler, text(5), 1000)
    while scheduler.is_busy:
        scheduler.step()
        peak = max(peak, scheduler.stats().cache_used_bytes)
    assert peak <= 4 * scheduler.models.runner.shape.page_bytes[0]


@pytest.mark.parametrize("family", ["Llama", "Qwen3_5"])
def test_all_bytes_return_without_the_garbage_collector(family):
    scheduler = Scheduler(twins(family)[0])
    gc.disable()
    try:
        for seed in range(3):
            ask(scheduler, text(100) + text(30, seed), drafter=lambda at: [5, 6])
        while scheduler._prefixes.drop_oldest():
            pass
        assert scheduler.stats().cache_used_bytes == 0
    finally:
        gc.enable()


def test_eight_bits_nearly_halve_the_cache():
    model, twin = twins("Qwen3")
    wide, narrow = (Scheduler(model, cache_size=1 << 24, cache_bits=bits) for bits in (16, 8))
    assert narrow.stats().cache_tokens > 1.85 * wide.stats().cache_tokens
    sequence = ask(narrow, text(200), 20)
    assert error_from_twin(sequence, twin) < 0.05
    Alone(model, cache_bits=8).assert_same_bits(sequence)


@pytest.mark.skipif(not memory._OWN_CGROUPS.exists(), reason="only Linux has cgroups")
@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/pod/box", "pod", "memory.max memory.current inactive_file"),
        (
            "4:memory:/box",
            "memory",
            "memory.limit_in_bytes memory.usage_in_bytes total_inactive_file",
        ),
    ],
)
def test_a_containers_limit_counts(line, folder, names, tmp_path, monkeypatch):
    limit, used, cached = names.split()
    (group := tmp_path / folder).mkdir()
    (group / limit).write_text("300000000\n")
    (group / used).write_text("250000000\n")
    (group / "memory.stat").write_text(f"anon 1\n{cached} 50000000\n")
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.free_bytes(torch.device("cpu")) == 100_000_000
    assert Scheduler(twins("Llama")[0]).stats().cache_bytes == 50_000_000
