"""ollama's published files, which name some keys and tensors otherwise, and leave some keys out."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

TOWERS = re.compile(r"(v|a|mm|model\.vision_tower)\.")
"""The tensors for images and sound, which llama.cpp keeps in a second file."""


@dataclass(frozen=True)
class Blob:
    architecture: str
    metadata: dict[str, Any]
    names: dict[str, str]
    """Each tensor's name in the file, with that which llama.cpp gives it."""

    @property
    def has_towers(self) -> bool:
        return any(map(TOWERS.match, self.names))

    @property
    def lacks_pre_tokenizer(self) -> bool:
        return self.metadata.get("tokenizer.ggml.pre") in (None, "", "default")

    def get(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def default(self, key: str, value: object) -> None:
        if self.get(key) is None:
            self.metadata[f"{self.architecture}.{key}"] = value

    def rename(self, pattern: str, replacement: str) -> None:
        self.names.update({k: re.sub(pattern, replacement, it) for k, it in self.names.items()})
