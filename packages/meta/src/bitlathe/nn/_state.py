"""A quantized tensor as plain tensors in the stored format, for state dicts and files.

The tensor's own name holds a header, so that a reader that knows nothing of the format meets a
shape that cannot be the weight's and raises, instead of leaving the weight random.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe._base.arguments import check_bits, check_group_size
from bitlathe._weight.checks import check_encoding, check_version, format_version, with_scale_dtype
from bitlathe._weight.weight import QuantizedWeight, blank_weight
from bitlathe.nn._tensor import DTYPES, QuantizedTensor
from bitlathe_core.format import PLAIN, Encoding, StoredWeight, WeightInfo

REQUIRED = (".codes", ".scales", ".offsets")
SUFFIXES = (*REQUIRED, ".perm")


class Header(NamedTuple):
    """What the int64 values under a weight's name say. The format's version comes before them."""

    bits: int
    group_size: int
    """0 for one group per row."""
    n: int
    k: int
    experts: int
    """0 for a single matrix."""
    transposed: int
    dtype: int
    """An index into DTYPES."""
    encoding: Encoding = PLAIN
    """In format 2: the zero point or -1, the groups of a block, and the table's float64 bits."""

    @classmethod
    def make(
        cls,
        shape: Sequence[int],
        bits: int,
        group_size: int | None,
        transposed: bool,
        dtype: torch.dtype,
        encoding: Encoding = PLAIN,
    ) -> Header:
        """`shape` is [N, K] or [E, N, K], also where the model holds the weight transposed."""
        *experts, n, k = shape
        sizes = bits, group_size or 0, n, k, sum(experts)
        return cls(*sizes, int(transposed), DTYPES.index(dtype), encoding)

    @classmethod
    def of(cls, tensor: QuantizedTensor) -> Header:
        weight = tensor.quantized
        kind = weight.bits, weight.group_size, tensor._transposed, tensor.dtype
        return cls.make(weight.shape, *kind, weight._info.encoding)

    @classmethod
    def read(cls, name: str, values: Tensor) -> Header:
        if values.dtype != torch.int64 or values.ndim != 1 or not len(values):
            raise ValueError(
                f"{name} must be the int64 header of a quantized weight, got a {values.dtype} "
                f"tensor of shape {list(values.shape)}; load float weights before quantizing"
            )
        check_version(name, int(values[0]))
        version, *numbers = values[:10].tolist()
        if len(values) != 8 if version == 1 else len(values) < 10:
            count = 8 if version == 1 else "10 or more"
            raise ValueError(f"{name} must hold {count} numbers, got {len(values)}")
        header = cls(*numbers[:7])
        check_bits(name, header.bits)
        check_group_size(name, header.group_size or None)
        if min(numbers[:7]) < 0 or header.transposed > 1 or header.dtype >= len(DTYPES):
            raise ValueError(f"{name} is not a valid header: {values[:8].tolist()}")
        if version == 1:
            return header
        zero, block_groups = numbers[7:]
        table = values[10:].view(torch.float64).tolist() or None
        zero = None if zero == -1 else zero
        return header._replace(
            encoding=check_encoding(name, header.bits, table, zero, block_groups)
        )

    def to_tensor(self) -> Tensor:
        table, zero, block_groups = self.encoding
        numbers = [format_version(self.encoding), *self[:7]]
        if self.encoding != PLAIN:
            numbers += -1 if zero is None else zero, block_groups
            numbers += array("q", array("d", table or ()).tobytes())
        return torch.tensor(numbers, device="cpu")

    @property
    def leading(self) -> tuple[int, ...]:
        return (self.experts,) if self.experts else ()

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the float tensor."""
        return (*self.leading, *((self.k, self.n) if self.transposed else (self.n, self.k)))

    def info(self, scales: Tensor | None = None) -> WeightInfo:
        """With the dtype that the stored scales have, or else float16."""
        info = WeightInfo(self.n, self.k, self.bits, self.group_size or None, torch.float16)
        info = info.encoded(self.encoding)
        return info if scales is None else with_scale_dtype(info, scales)

    def wrap(
        self, weight: QuantizedWeight, dtype: torch.dtype | None, exact: bool
    ) -> QuantizedTensor:
        dtype = dtype or DTYPES[self.dtype]
        return QuantizedTensor._wrap(weight, dtype, transposed=bool(self.transposed), exact=exact)

    def weight(self, name: str, stored: StoredWeight, perm: Tensor | None) -> QuantizedWeight:
        """The checked weight of these tensors. It keeps none of their memory."""
        if stored.codes.shape[:-2] != self.leading:
            raise ValueError(
                f"{name}: codes of shape {list(stored.codes.shape)} do not fit a weight of shape "
                f"{list(self.shape)}"
            )
        return QuantizedWeight._from_stored(name, stored, self.info(stored.scales), perm)

    def on_meta(self) -> QuantizedWeight:
        return blank_weight(self.info(), self.leading, torch.device("meta"))


def to_tensors(name: str, tensor: QuantizedTensor) -> dict[str, Tensor]:
    """The header, which is always on the CPU, and copies of the stored tensors."""
    weight = tensor.quantized
    values = zip(SUFFIXES, (*weight._stored(), weight.perm), strict=True)
    header = Header.of(tensor).to_tensor()
    return {name: header} | {name + suffix: part for suffix, part in values if part is not None}


def from_tensors(name: str, header: Header, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
    stored = StoredWeight(*(tensors[name + suffix] for suffix in REQUIRED))
    return header.weight(name, stored, tensors.get(name + ".perm"))
