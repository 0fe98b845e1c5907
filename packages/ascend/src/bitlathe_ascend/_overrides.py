"""torch's own `mul` on the SIMT kernel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from bitlathe_ascend._mul import accepts, multiply
from bitlathe_core.overrides import Override


def mul() -> list[Override]:
    """`aten::multiply` and its variants are written in terms of these, so they are covered too."""
    key = "PrivateUse1"
    return [
        Override("aten::mul.Tensor", key, multiply, accepts),
        Override("aten::mul.Scalar", key, multiply, accepts),
        Override("aten::mul.out", key, multiply, accepts),
        Override("aten::mul_.Tensor", key, _multiply_in_place, _accepts_in_place),
        Override("aten::mul_.Scalar", key, _multiply_in_place, _accepts_in_place),
    ]


def _accepts_in_place(a: Any, b: Any) -> bool:
    return accepts(a, b, out=a)


def _multiply_in_place(a: Tensor, b: Any) -> Tensor:
    return multiply(a, b, out=a)
