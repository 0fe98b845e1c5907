"""Reading settings that came from a file, where any value may be of any type."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from bitlathe_core.errors import CheckpointError


@dataclass(frozen=True)
class Settings:
    """A null counts as absent. Keys are alternative spellings, of which the first present wins."""

    file: Path
    values: Mapping[str, Any]
    prefix: str = ""
    """Of every key."""

    def get(self, *keys: str, default: Any = None) -> Any:
        found = (self.values.get(self.prefix + key) for key in keys)
        return next((value for value in found if value is not None), default)

    def refuse(self, key: str, value: object, allowed: str) -> NoReturn:
        raise CheckpointError(
            f"{self.file} has {self.prefix}{key} {reprlib.repr(value)}, and bitlathe reads only "
            f"{allowed}"
        )

    def word(self, *keys: str, among: Collection[str], default: str | None = None) -> str:
        """One of some lower-case names, whatever its case."""
        value = self.get(*keys, default=default)
        if not isinstance(value, str) or value.strip().lower() not in among:
            self.refuse(keys[0], value, ", ".join(among))
        return value.strip().lower()

    def integer(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(*keys, default=default)
        if type(value) is not int or not least <= value < 2**31:
            self.refuse(keys[0], value, f"a whole number from {least} to 2**31 - 1")
        return value

    def integers(self, key: str, count: int, default: Any = None, least: int = 1) -> list[int]:
        """A list of `count` whole numbers, or one that stands for them all."""
        value = self.get(key, default=default)
        values = value if isinstance(value, list) else [value] * count
        if len(values) != count or not all(type(v) is int and least <= v < 2**31 for v in values):
            self.refuse(key, value, f"{count} whole numbers from {least} to 2**31 - 1")
        return values

    def number(self, *keys: str, default: float | None = None) -> float:
        value = self.get(*keys, default=default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(keys[0], value, "a positive number")
        return float(value)

    def check_numbers(self, pattern: str) -> None:
        """For another library's settings, where text in place of a number fails late or never."""
        for key in filter(re.compile(pattern).fullmatch, self.values):
            value = self.get(key, default=[])
            if not {*map(type, value if isinstance(value, list) else [value])} <= {int, float}:
                self.refuse(key, value, "numbers, without quotes")

    def bits(self, *keys: str, among: Collection[int], default: int | None = None) -> int:
        value = self.get(*keys, default=default)
        if type(value) is not int or value not in among:
            self.refuse(keys[0], value, f"a whole number among {list(among)}")
        return value

    def section(self, key: str) -> Settings:
        value = self.get(key) or {}
        if not isinstance(value, dict):
            self.refuse(key, value, "an object")
        return Settings(self.file, value)

    def sections(self) -> dict[str, Settings]:
        """The values that are objects, such as the settings of single layers."""
        objects = [key for key, value in self.values.items() if isinstance(value, dict)]
        return {key: self.section(key) for key in objects}
