"""Tells whether a model may compute something else than it did, so that its caches are stale."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from bitlathe._base.torch_internals import GLOBAL_HOOKS
from bitlathe.nn._tensor import QuantizedTensor

_MOST_SUMMED = 1 << 20
"""Values. A write through `.data` leaves no other trace than in the values."""


class Fingerprint:
    def __init__(self, model: nn.Module) -> None:
        self._held: list[object] = []
        """So that no other object can take the id of one that was seen."""
        config = vars(getattr(model, "config", self))
        self.facts = [self._of(it) for it in (GLOBAL_HOOKS, config, *map(vars, model.modules()))]

    def _of(self, value: Any) -> object:
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return value.hex()
        if isinstance(value, dict):
            return [(key, self._of(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return list(map(self._of, value))
        if type(value) is QuantizedTensor:  # whatever changes one gives it new attributes
            value = vars(value)
        self._held.append(value)
        if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided:
            return id(value), type(value)
        is_small = value.is_cpu and value.numel() <= _MOST_SUMMED
        values = (
            hash(value.detach().flatten().view(torch.uint8).numpy().tobytes()) if is_small else 0
        )
        return id(value), value.data_ptr(), value.is_inference() or value._version, values
