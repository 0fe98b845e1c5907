"""What a backend promises, and what it can rely on.

bitlathe describes each call, and a backend answers with a kernel or a refusal. Answers are cached,
so they depend on the description alone. Arguments are validated, and empty work is answered,
before any kernel runs. A weight's `perm` is applied outside the kernels, which never see it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch

from bitlathe_core.format import StoredWeight, WeightInfo

if TYPE_CHECKING:
    from bitlathe_core import Library
    from bitlathe_core.overrides import Override

CONTRACT_VERSION = 1

Parts = tuple[torch.Tensor, ...]
"""A weight in some layout. Kernels only read it."""


class Layout(ABC):
    """A way to hold a weight in memory. Both directions keep every code, scale and offset."""

    name: ClassVar[str]
    """Unique among all backends."""

    @abstractmethod
    def pack(self, weight: StoredWeight, info: WeightInfo) -> Parts: ...

    @abstractmethod
    def unpack(self, parts: Parts, info: WeightInfo) -> StoredWeight: ...


class _StoredLayout(Layout):
    name = "stored"

    def pack(self, weight: StoredWeight, info: WeightInfo) -> Parts:
        return tuple(weight)

    def unpack(self, parts: Parts, info: WeightInfo) -> StoredWeight:
        return StoredWeight(*parts)


STORED: Layout = _StoredLayout()
"""The stored format itself: the parts are the codes, scales and offsets."""


@dataclass(frozen=True)
class Call:
    """The description of a call. Each subclass gives the signature of its kernels."""

    operation: ClassVar[str]
    device: torch.device


@dataclass(frozen=True)
class LinearCall(Call):
    """`run(x, parts, bias)` returns `x @ w.T + bias` as a contiguous [..., N] tensor of `dtype`.

    x is a contiguous [..., K] tensor of `dtype`, with `rows` rows in all. The bias is None or a
    contiguous [N] tensor of `dtype`.
    """

    operation = "linear"
    dtype: torch.dtype
    rows: int
    weight: WeightInfo
    exact: bool


@dataclass(frozen=True)
class EmbeddingCall(Call):
    """`run(indices, parts)` returns those rows of the weight as an [M, K] tensor of `dtype`.

    The indices are a contiguous int64 [M] tensor, each from 0 to N - 1.
    """

    operation = "embedding"
    dtype: torch.dtype
    weight: WeightInfo


@dataclass(frozen=True)
class DequantizeCall(Call):
    """`run(parts)` returns the weight as an [N, K] tensor of `dtype`."""

    operation = "dequantize"
    dtype: torch.dtype
    weight: WeightInfo


@dataclass(frozen=True)
class Kernel:
    name: str
    run: Callable[..., torch.Tensor]
    layout: Layout = STORED
    """The layout in which `run` receives the weight."""
    fallback: bool = False
    """Whether it is a slow last resort. Running one warns once, unless it was asked for by name."""


@dataclass(frozen=True)
class Refusal:
    reason: str
    """What was received and what is allowed, such as "3 bits; it has kernels for 4 and 8"."""


class Backend(ABC):
    """A set of kernels, named by an entry point in the group `bitlathe.backends`.

    Importing and constructing a backend loads no vendor library and touches no driver.
    """

    contract: ClassVar[int]
    """The CONTRACT_VERSION that the backend was written for, as a literal."""
    name: ClassVar[str]
    devices: ClassVar[tuple[str, ...]]
    """The torch device types whose tensors it takes."""
    operations: ClassVar[tuple[str, ...]]
    """The `Call.operation` of each kind of call that it offers."""
    priority: ClassVar[int]
    """The highest is asked first. `reference` has 0 and `cpu` has 50."""
    automatic: ClassVar[bool] = True
    """If false, it is chosen only by name."""

    def probe(self) -> None:  # noqa: B027
        """Loads what the backend needs. It runs once, before the first `select`.

        Raise BackendAbsent if the library or device is missing. Other errors mark it broken.
        """

    @abstractmethod
    def select(self, call: Call) -> Kernel | Refusal:
        """Answers a call on one of its `devices`, for one of its `operations`."""

    def details(self) -> Mapping[str, str]:
        """Facts about a ready backend, for `bitlathe doctor`."""
        return {}

    def limits(self) -> Mapping[str, float]:
        """Measures the device's peak rates, for `bitlathe bench`.

        The keys are `bytes_per_second` (memory reads) and `multiply_adds_per_second` (int8).
        """
        return {}

    def libraries(self) -> Sequence[Library]:
        """The libraries that a ready backend loaded, for `bitlathe doctor`."""
        return ()

    def overrides(self) -> Sequence[Override]:
        """The overrides of torch's operators that `bitlathe.enable_overrides` installs."""
        return ()
