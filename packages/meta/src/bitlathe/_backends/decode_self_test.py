"""The self-test of `decode`: a small conformance case for each kind of operation in a program.

It runs when a backend is first chosen for such a program, and costs nothing at the start.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from bitlathe_core import decoder
from bitlathe_core.contract import Backend, Kernel

if TYPE_CHECKING:
    from bitlathe_core.testing._decoder_case import DecodeCase


def check(backend: Backend, call: decoder.DecodeCall) -> None:
    """Raises AssertionError if the backend is wrong in a case that it takes."""
    for kinds, case in _cases(call.dtype, call.exact):
        if call.program.kinds.intersection(kinds.split()):
            answer = backend.select(case.call(call.device))
            if isinstance(answer, Kernel):
                case.check(answer, call.device)


def common_calls(device: torch.device) -> Iterator[decoder.DecodeCall]:
    return (case.call(device) for _, case in _cases(torch.float32, False))


def _cases(dtype: torch.dtype, exact: bool) -> list[tuple[str, DecodeCase]]:
    """Each with the names of the operations that it tests."""
    from bitlathe_core.testing import _cache_cases as cached
    from bitlathe_core.testing import _decoder_cases as cases

    attention = dtype, exact, (4, 2), 16, ((65, 1), (0, 3)), None
    return [
        ("RmsNorm Gate Add", cases.RowwiseCase(dtype, exact, 2, 2, 40, "silu")),
        ("Scale Gather Temperature ClearPadding", cases.ScalingCase(dtype, exact, 3, 20)),
        ("Embed Head", cases.TokensCase(dtype, exact, 4, None, None)),
        ("Project", cases.ProjectCase(dtype, exact, 1, 100, (4, 6), 1)),
        ("Experts", cases.ExpertsCase(dtype, exact, 1, 4, 2, "silu")),
        ("Rope Attention", cached.AttentionCase(*attention)),
        ("Convolve DeltaRule", cached.RecurrentCase(dtype, exact, (1, 2, 8, 8), 4, ((1, 3, 1),))),
    ]
