"""A file's keys and tensors, while a family's steps make them from a model."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor

from bitlathe._conversion.outgoing import Outgoing


@dataclass(frozen=True)
class Draft:
    architecture: str
    config: Any
    """That of transformers' language model."""
    tensors: dict[str, Outgoing]
    """Under llama.cpp's names."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Without the architecture's prefix. A value's Python type gives its type in the file."""
    limits: dict[str, int] = field(default_factory=dict)
    """Settings that llama.cpp does not apply, with the context within which none matters."""
    warnings: list[str] = field(default_factory=list)

    def size(self, key: str) -> int:
        return int(self.keys[key])

    def named(self, pattern: str) -> list[str]:
        return [name for name in self.tensors if re.search(pattern, name)]

    def change(self, pattern: str, change: Callable[[Outgoing], Outgoing]) -> None:
        for name in self.named(pattern):
            self.tensors[name] = change(self.tensors[name])

    def compute(self, pattern: str, function: Callable[[Tensor], Tensor]) -> None:
        self.change(pattern, lambda tensor: tensor.holding(function(tensor.floats().float())))

    def add(self, name: str, values: Tensor) -> None:
        self.tensors[name] = Outgoing(name, values.float())

    def require(self, **settings: object) -> None:
        """Those that no key states, and for which llama.cpp has one value."""
        for name, fixed in settings.items():
            if (value := getattr(self.config, name, fixed)) != fixed and (value or fixed):
                self.refuse(name, value, repr(fixed))

    def refuse(self, setting: str, value: object, allowed: str) -> NoReturn:
        raise ValueError(
            f"save: the model has {setting}={value!r}, and llama.cpp's {self.architecture} runs "
            f"only {allowed}; leave out format, or choose 'compressed-tensors'"
        )
