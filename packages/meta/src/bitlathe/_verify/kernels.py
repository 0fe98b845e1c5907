"""The conformance cases: the quick grid, and those at the shapes of real layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from bitlathe._verify.checks import Check, Refused
from bitlathe_core.contract import Backend, Refusal
from bitlathe_core.testing._case import Case
from bitlathe_core.testing._format2_cases import format2_cases
from bitlathe_core.testing._invariance_cases import InvarianceCase, invariance_cases
from bitlathe_core.testing._layer_cases import ExpertsCase, layer_cases
from bitlathe_core.testing._suite import GRIDS


def checks(backend: Backend, device: torch.device, shrink: int) -> Iterator[Check]:
    layers = [it for it in layer_cases(shrink) if it.call(device).operation in backend.operations]
    sections: dict[str, Sequence[Case]] = {
        "real layers": [case for case in layers if not isinstance(case, ExpertsCase)],
        "routed experts": [case for case in layers if isinstance(case, ExpertsCase)],
        **{operation: list(GRIDS[operation](False)) for operation in backend.operations},
        "format 2": list(format2_cases(backend.operations, backend.format_additions, False)),
    }
    for section, cases in sections.items():
        for case in _thinned(cases, shrink):
            yield Check(section, str(case), partial(_run, backend, case, device))
    for promise in list(invariance_cases(backend))[:: shrink | 1]:
        yield Check("batch invariance", str(promise), partial(_compare, backend, promise, device))


def _compare(backend: Backend, case: InvarianceCase, device: torch.device) -> None:
    if not case.check(backend, device):
        raise Refused("it does not take this weight at two numbers of rows")


def _thinned(cases: Sequence[Case], shrink: int) -> Iterator[Case]:
    """About one in `shrink`, but a few of each dtype."""
    by_dtype = defaultdict(list)
    for case in cases:
        by_dtype[getattr(case, "dtype", None)].append(case)
    for alike in by_dtype.values():
        # Odd, or it would fall in step with the rows.
        yield from alike[:: min(shrink, len(alike) // 3) | 1]


def _run(backend: Backend, case: Case, device: torch.device) -> None:
    answer = backend.select(case.call(device))
    if isinstance(answer, Refusal):
        raise Refused(answer.reason)
    if isinstance(case, ExpertsCase) and answer.run_experts is None:
        raise Refused("it has no kernel for all experts at once, so they run one by one")
    case.check(answer, device)
