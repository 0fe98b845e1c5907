"""What takes part in a race: one kernel, with enough copies of a weight to outgrow the caches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

TILE = 64
"""Every weight repeats this many random rows, so it is quick to build and to check in full."""

_MAX_COPIES = 2048


class Declined(Exception):
    """A peer cannot run this problem. The message says why."""


@dataclass(frozen=True)
class Problem:
    n: int
    k: int
    group_size: int | None
    device: torch.device
    working_set: int
    """The bytes that the copies of a weight should fill."""

    def copies(self, weight_bytes: int) -> int:
        return min(_MAX_COPIES, -(-self.working_set // weight_bytes))

    def tiled(self, tile: torch.Tensor) -> torch.Tensor:
        """Repeats rows until there are N."""
        return tile[torch.arange(self.n) % len(tile)]

    def nearest_group(self, supported: Collection[int]) -> int:
        """The group for a peer: ours if it has it, and otherwise the closest that divides K."""
        dividing = [group for group in supported if self.k % group == 0]
        if not dividing:
            raise Declined(f"K = {self.k} is not a multiple of {min(supported)}")
        return min(dividing, key=lambda group: abs(group - (self.group_size or self.k)))


@dataclass(frozen=True)
class Entrant:
    bind: Callable[[torch.Tensor], Sequence[Callable[[], object]]]
    """Given x, one call for each copy of the weight. A call returns something like `x @ w.T`."""
    tile: torch.Tensor
    """The rows that the weight repeats, as floats."""
    weight_bytes: int
    tolerance: float
    """The relative error above which its output counts as wrong."""
    products_per_call: int = 1
    describe: Callable[[torch.Tensor], str] = field(default=lambda x: "")
    """Names the kernel that runs for x, if that depends on x."""
    wait: Callable[[], None] | None = None
    """Finishes the calls made so far, for a peer whose queue is not torch's."""
    read: Callable[[object], object] = field(default=lambda output: output)
    """Turns a call's output into something that `torch.as_tensor` takes."""


@dataclass(frozen=True)
class Peer:
    """One kernel of another project."""

    family: str
    kernel: str
    widths: Collection[int]
    """The widths of ours that it is raced against."""
    build: Callable[[Problem], Entrant] = field(compare=False)


@dataclass(frozen=True)
class Missing:
    """A family of peers that this machine lacks."""

    remedy: str


def raced_against(bits: int) -> tuple[int, ...]:
    """Kernels of 1 and 7 bits are rare, so ours also meet those of the next width up."""
    return (bits - 1, bits) if bits in (2, 8) else (bits,)


def random_tile(k: int, bits: int, group: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, scales that any 16-bit float holds exactly, and `scale * (code - 2**(bits - 1))`."""
    generator = torch.Generator().manual_seed(bits)
    codes = torch.randint(2**bits, (TILE, k), dtype=torch.uint8, generator=generator)
    scales = torch.randint(8, 16, (TILE, -(-k // group)), generator=generator) / 2 ** (7 + bits)
    values = (codes.float() - 2 ** (bits - 1)) * scales[:, torch.arange(k) // group]
    return codes, scales, values
