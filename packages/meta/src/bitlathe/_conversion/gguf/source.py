"""A file's settings and tensors, as a family's description reads and rearranges them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bitlathe._conversion.entry import Entry
from bitlathe._conversion.settings import Settings


@dataclass(frozen=True)
class Source:
    keys: Settings
    """Those of its architecture, without that prefix."""
    tensors: dict[str, Entry]
    """Under llama.cpp's names."""
    config: dict[str, Any]
    """transformers' config, as far as it is known."""

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    def size(self, key: str) -> int:
        return self.keys.integer(key)

    def named(self, pattern: str) -> list[str]:
        return [name for name in self.tensors if re.search(pattern, name)]

    def change(self, pattern: str, change: Callable[[str, Entry], Entry]) -> None:
        for name in self.named(pattern):
            self.tensors[name] = change(name, self.tensors[name])

    def drop(self, pattern: str) -> None:
        for name in self.named(pattern):
            del self.tensors[name]
