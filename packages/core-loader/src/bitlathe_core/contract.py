"""What a backend promises, and what it can rely on.

bitlathe describes each call, and a backend answers with a kernel or a refusal. Answers are cached,
so they depend on the description alone. Arguments are validated, and empty work is answered,
before any kernel runs. A weight's `perm` is applied outside the kernels, which never see it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, Literal

import torch
from typing_extensions import TypeVar

from bitlathe_core.format import StoredWeight, WeightInfo

if TYPE_CHECKING:
    from bitlathe_core import Library
    from bitlathe_core.overrides import Override

__all__ = [
    "CONTRACT_VERSION",
    "SCALE_BLOCKS",
    "STORED",
    "Backend",
    "Call",
    "DequantizeCall",
    "EmbeddingCall",
    "Kernel",
    "Layout",
    "LinearCall",
    "MatmulCall",
    "MulCall",
    "Parts",
    "QuantizeCall",
    "Refusal",
    "ScaledMatmulCall",
    "Scheme",
]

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
class QuantizeCall(Call):
    """`run(values, importance, scales, offsets)` returns the nearest codes, in the stored format.

    The values are finite float32 [N, K]. The scales and offsets come in as those of min-max
    rounding, and the kernel improves them in place: it weights each column's squared error by its
    positive float32 [K] importance, but lets no group's plain squared error rise. All four are
    contiguous.
    """

    operation = "quantize"
    weight: WeightInfo


@dataclass(frozen=True)
class MatmulCall(Call):
    """`run(a, b, bias)` returns `activation(a @ b + bias)` as a contiguous tensor of `dtype`.

    a is [M, K] and b is [K, N], both of `dtype`, and both with a leading dimension unless `batch`
    is None. The bias is a contiguous [N] tensor of `dtype`, or None.
    """

    operation = "matmul"
    dtype: torch.dtype
    batch: int | None
    m: int
    n: int
    k: int
    a_transposed: bool
    """Whether it is `a.mT` that is contiguous, in place of a."""
    b_transposed: bool
    has_bias: bool
    activation: Literal["relu", "gelu"] | None


Scheme = Literal["int8", "fp8", "mxfp8", "nvfp4"]

SCALE_BLOCKS = {"mxfp8": 32, "nvfp4": 16}
"""How many values along K share a scale, in the schemes that have blocks. The last may be short."""


@dataclass(frozen=True)
class ScaledMatmulCall(Call):
    """`run(a, b, scale_a, scale_b, bias, alpha)` returns a contiguous [M, N] tensor of `dtype`.

    That is `alpha * (a * scale_a) @ (b * scale_b) + bias`. a is [M, K] and b is [K, N]; in nvfp4,
    a byte holds two neighbours along K, the first in its low half. The scales are contiguous:

        int8, fp8   float32          [M, 1] or [1, 1]    [1, N] or [1, 1]
        mxfp8       float8_e8m0fnu   [M, blocks]         [blocks, N]
        nvfp4       float8_e4m3fn    [M, blocks]         [blocks, N]

    A float32 scale tensor may lack dimensions of size 1; the description has them all. The bias is
    a contiguous [N] tensor, or None. `alpha` is a float.
    """

    operation = "scaled_matmul"
    dtype: torch.dtype
    scheme: Scheme
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    m: int
    n: int
    k: int
    """In values, not bytes."""
    a_transposed: bool
    """Whether it is `a.mT` that is contiguous, in place of a."""
    b_transposed: bool
    scale_a_shape: tuple[int, int]
    scale_b_shape: tuple[int, int]
    bias_dtype: torch.dtype | None


@dataclass(frozen=True)
class MulCall(Call):
    """`run(a, b)` returns what `torch.mul(a, b)` does: a new tensor of `dtype`.

    The operands have any strides, and shapes that broadcast. One of them may be a Python number,
    or a 0-d tensor on the CPU.
    """

    operation = "mul"
    dtype: torch.dtype
    a_dtype: torch.dtype | None
    """None for a Python number."""
    b_dtype: torch.dtype | None


_Output = TypeVar("_Output", default=torch.Tensor)


@dataclass(frozen=True)
class Kernel(Generic[_Output]):
    name: str
    run: Callable[..., _Output]
    """Returns a tensor, or for `decode` a `Result`."""
    layout: Layout = STORED
    """The layout in which `run` receives the weight."""
    fallback: bool = False
    """Whether it is a slow last resort. Running one warns once, unless it was asked for by name."""
    composite: bool = False
    """Whether it only calls torch's operators, so that autograd and tracing see through it."""
    run_experts: Callable[..., torch.Tensor] | None = None
    """For `linear`, optionally: `run_experts(x, ends, experts)`, which never waits for the device.

    Rows `ends[e - 1]` to `ends[e]` of the [rows, K] x go through the parts `experts[e]`, and any
    later rows give zeros. `ends` is a contiguous int32 tensor on the device, and is not validated.
    """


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
    decode_operations: ClassVar[tuple[str, ...]] = ()
    """The names of the operations that its decoder runs. It is given no program with another."""
    priority: ClassVar[int]
    """The highest is asked first. `reference` has 0 and `cpu` has 50."""
    automatic: ClassVar[bool] = True
    """If false, it is chosen only by name."""
    format_additions: ClassVar[tuple[str, ...]] = ()
    """Which of format 2's "table" and "two-level" it takes. Other weights reach it as format 1."""
    batch_invariant: ClassVar[tuple[str, ...]] = ()
    """The operations that give a row the same bits whatever rows share its call, on any threads."""

    def probe(self) -> None:  # noqa: B027
        """Loads what the backend needs. It runs once, before the first `select`.

        Raise BackendAbsent if the device is missing. A LibraryNotFound marks it absent if there is
        no such file, and broken if no copy is usable. Other errors mark it broken.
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
