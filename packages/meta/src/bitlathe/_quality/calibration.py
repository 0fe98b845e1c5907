"""Quantizing a model's weights for the inputs that they meet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import nn

from bitlathe._feedback import Moments
from bitlathe._plan import Target
from bitlathe._quality.blocks import Trace, find_blocks
from bitlathe._quality.observer import Observer
from bitlathe._quality.progress import track
from bitlathe._quality.running import Input


def statistics(
    model: nn.Module, targets: Sequence[Target], inputs: Sequence[Input], stage: str = "Calibrating"
) -> Iterator[tuple[int, list[Moments | None]]]:
    """Each target's index with its statistics, which are made and dropped a block at a time.

    They are the float model's, which is not changed, so they serve for any width.
    """
    layers = {slot.module for target in targets for slot in target.slots}
    blocks = list(dict.fromkeys(find_blocks(model, layers)))
    owners = {inner: block for block in blocks for inner in block.modules()}
    homes = [owners.get(target.slots[0].module) for target in targets]
    observer, traces = Observer(targets), [Trace(source) for source in inputs]

    def watching(trace: Trace, *, at_home: bool) -> Observer:
        """A product inside its weight's own block counts in the replay, and any other at once."""
        observer.wants = lambda index: (trace.running[:1] == [homes[index]]) == at_home
        observer.real_tokens = trace.source.real_tokens()
        return observer

    def finished(block: nn.Module | None) -> Iterator[tuple[int, list[Moments | None]]]:
        return ((index, observer.take(index)) for index, home in enumerate(homes) if home is block)

    for trace in track(f"{stage}: running the inputs", traces):
        with watching(trace, at_home=False):
            trace.record(model, blocks)
    yield from finished(None)
    for block in track(f"{stage}: block by block", blocks):
        for trace in traces:
            with watching(trace, at_home=True):
                trace.replay_through(block)
        yield from finished(block)


def note(target: Target, moments: Sequence[Moments | None]) -> str | None:
    """Where a target's calibration fell short, for the report."""
    unseen = sum(entry is None for entry in moments)
    if unseen == len(moments):
        if all(isinstance(slot.module, nn.Embedding) for slot in target.slots):
            return None  # a look-up has no inputs to weigh
        return "no input but zeros reached it, so it was rounded without calibration"
    weakness = next(filter(None, (entry.weakness() for entry in moments if entry)), None)
    if not unseen:
        return weakness
    idle = (
        f"{unseen} of its {len(moments)} experts saw no token and were rounded without calibration"
    )
    return idle if weakness is None else f"{idle}; {weakness}"
