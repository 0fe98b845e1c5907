"""The decoder's graphs, memory and limits, beyond the conformance suite."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from cuda import cases
from cuda.stand_in.driver import stream_of

from bitlathe_core import decoder as ops
from bitlathe_core.testing import _decoder_cases
from bitlathe_cuda._decoder import steps

CPU = torch.device("cpu")


@pytest.mark.parametrize("backwards", [False, True])
def test_one_graph_replays_with_other_lengths_and_sequences(machine, backwards):
    made = machine()
    made.driver.backwards = backwards
    batches = [(0, 1)], [(63, 2), (5, 1), (1030, 1)], [(2100, 8)], [(64, 1)] * 8, [(1, 1)]
    kernel = made.backend.select(cases.attention((0, 1), dim=16).call(CPU))
    for sequences in batches:
        cases.attention(*sequences, dim=16).check(kernel, CPU)
    assert made.driver.replays == made.driver.replays[:1] * len(batches)


def test_a_table_that_has_grown_too_long_gets_a_new_graph(machine, monkeypatch):
    monkeypatch.setattr(steps, "LEAST_WORDS", 1)
    made = machine()
    kernel = made.backend.select(cases.attention((0, 1), heads=(1, 1), dim=6).call(CPU))
    for past in (0, 100, 8000, 0):
        cases.attention((past, 1), heads=(1, 1), dim=6).check(kernel, CPU)
    first, same, second, last = made.driver.replays
    assert first == same != second == last
    assert len(made.driver.executables) == 1


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        cases.attention((70, 2), heads=(2, 1), dim=512, extra="int8"),
        cases.attention((130, 1), heads=(3, 3), dim=272, window=65, extra="padded"),
        cases.recurrent(),
        cases.mixture(),
        cases.mixture(3, None),
        cases.projection(9),
        _decoder_cases.RowwiseCase(torch.float32, False, 18, 1, 300, "gelu_tanh"),
    ],
    ids=lambda case: str(case).partition("-")[0],
)
def test_each_kernel_that_shares_memory_in_both_orders(machine, case, backwards):
    made = machine()
    made.driver.backwards = backwards
    made.check(case)


def test_threads_and_streams_share_a_decoder(machine):
    made = machine()
    kernel = made.backend.select(cases.attention((0, 1)).call(CPU))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda past: cases.attention((past, 2)).check(kernel, CPU), range(8)))
    made.current_stream = 5
    cases.attention((0, 1)).check(kernel, CPU)
    assert [stream for _, stream in set(made.driver.replays[:-1])] == [stream_of(0)]
    assert made.driver.replays[-1][1] == made.driver.launches[-1].stream == stream_of(0, 5)
    assert len(made.driver.executables) == 2


@pytest.mark.parametrize(
    "case", [cases.mixture(3), cases.projection(3)], ids=["experts", "project"]
)
def test_a_nan_stays_in_its_row(machine, case):
    call = case.call(CPU)
    kernel = machine().backend.select(call)
    x, step = torch.randn(3, call.program.input.width), ops.Step([ops.Sequence(3, 3)], [0] * 3)
    clean = kernel.run(x, step).output
    x[1] = torch.nan
    spoiled = kernel.run(x, step).output
    assert torch.equal(spoiled[::2], clean[::2])
    assert spoiled[1].isnan().all()


def test_a_step_that_does_not_fit_reaches_no_kernel(machine):
    made, case = machine(), cases.attention((3, 2), extra="padded")
    trial = case.trial(case.generator(), CPU)
    kernel, x = made.backend.select(case.call(CPU)), torch.from_numpy(trial.x).float()
    (sequence,) = trial.step.sequences
    for spoiled, message in (
        (sequence._replace(past=70, mask=None), "need pages"),
        (sequence._replace(mask=sequence.mask.to("meta")), "contiguous bytes on cpu"),
    ):
        with pytest.raises(ValueError, match=message):
            kernel.run(x, trial.step._replace(sequences=[spoiled]))
    with pytest.raises(ValueError, match="contiguous bytes on cpu"):
        kernel.run(x.mT.contiguous().mT, trial.step)
    assert made.driver.launches == made.driver.replays == []


def test_what_it_cannot_run_is_refused_by_name(machine):
    select, call = machine().backend.select, cases.mixture().call(CPU)
    assert select(cases.attention((0, 1), dim=528).call(CPU)).reason.startswith("heads of 528")

    def reason(operation):
        program = replace(call.program, operations=(operation,))
        return select(replace(call, program=program)).reason

    (experts,), (others,) = (
        call.program.operations,
        cases.mixture(bits=6).call(CPU).program.operations,
    )
    assert "several formats" in reason(experts._replace(down=(others.down[0], *experts.down[1:])))
    x = ops.Columns(0, 8)
    assert "its own single gate" in reason(ops.Gate(ops.Columns(2, 1), x, x, "silu"))
