"""The self-test of `decode`: a small conformance case for each kind of operation in a program.

It runs when a backend is first chosen for such a program, and costs nothing at the start. The CPU's
decoder gets only that. Any other may never have met this hardware, and is held to more.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bitlathe_core import decoder
from bitlathe_core.contract import Backend, Kernel

if TYPE_CHECKING:
    from bitlathe_core.testing._decoder_case import DecodeCase

_CHUNKS = 1, 1, 4, 12, 20, 32
"""They reach each size of a GPU's kernels, and together cross the edge of a page."""
_MOST_LOGITS = 4096

_passed: WeakKeyDictionary[Backend, set[tuple[torch.device, DecodeCase]]] = WeakKeyDictionary()


def check(backend: Backend, call: decoder.DecodeCall) -> None:
    """Raises AssertionError if the backend is wrong in a case that it takes."""
    passed = _passed.setdefault(backend, set())
    further = [] if backend.name == "cpu" else _further_cases(call)
    for kinds, case in [*_cases(call.dtype, call.exact), *further]:
        if call.program.kinds.intersection(kinds.split()) and (call.device, case) not in passed:
            answer = backend.select(case.call(call.device))
            if isinstance(answer, Kernel):
                case.check(answer, call.device)
                passed.add((call.device, case))


def check_sizes(backend: Backend | None, call: decoder.DecodeCall, kernel: Kernel) -> None:
    """Raises AssertionError unless this very program gives the same bits at once and in chunks.

    A model's trial step has a few tokens. This carries its verdict over to steps of other sizes.
    """
    if backend is None or backend.name == "cpu" or "decode" not in backend.batch_invariant:
        return
    at_once, in_chunks = _read(call, kernel, [sum(_CHUNKS)]), _read(call, kernel, _CHUNKS)
    for whole, parts in zip(at_once, in_chunks, strict=True):
        if not torch.equal(whole.nan_to_num(), parts.nan_to_num()):
            raise AssertionError(f"{sum(_CHUNKS)} tokens give other results at once than in chunks")


def _read(call: decoder.DecodeCall, kernel: Kernel, chunks: Iterable[int]) -> list[Tensor]:
    """The outputs of a fixed text, and its logits if there are any."""
    from bitlathe_core.testing._invariance_cases import new_sequence

    program, length, generator = call.program, sum(_CHUNKS), torch.Generator().manual_seed(0)
    ids = torch.randint(program.embeddings or 1, (length,), generator=generator).tolist()
    x = torch.randn(length, program.input.width if program.input else 0, generator=generator) / 20
    rotations = tuple(
        decoder.Rotation(0.9 ** torch.arange(max(count, 1), device=call.device).float())
        for count in program.rotations
    )
    sequence = new_sequence(program.cache, length, call.device)._replace(rotations=rotations)
    vocabulary = min(program.head.weight.shape[0], _MOST_LOGITS) if program.head else None
    results = []
    for past, end in pairwise([0, *accumulate(chunks)]):
        count = end - past
        part = sequence._replace(
            tokens=count, outputs=count, logits=count * bool(program.head), past=past
        )
        step = decoder.Step([part], list(range(past, end)), ids[past:end], vocabulary)
        results.append(kernel.run(program.input and x[past:end].to(call.device, call.dtype), step))
    return [torch.cat(parts) for parts in zip(*results, strict=True) if parts[0] is not None]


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


def _further_cases(call: decoder.DecodeCall) -> list[tuple[str, DecodeCase]]:
    """What a model meets only in use: a long text, a window, padding, drafts and full batches."""
    from bitlathe_core.testing import _cache_cases as cached
    from bitlathe_core.testing import _decoder_cases as cases

    common = call.dtype, call.exact
    extra: cached.Extra = "int8" if call.program.cache.dtype == torch.int8 else "plain"
    drafts = (2, 4, 3), (3, 2, 1), (0, 9, 2)
    return [
        ("Experts", cases.ExpertsCase(*common, 9, 4, 2, "silu", "clamped")),
        ("Attention", cached.AttentionCase(*common, (5, 1), 128, ((1400, 1), (7, 2)), None, extra)),
        ("Attention", cached.AttentionCase(*common, (2, 2), 40, ((190, 3),), 70, "padded")),
        ("Convolve DeltaRule", cached.RecurrentCase(*common, (1, 2, 16, 40), 4, drafts)),
    ]
