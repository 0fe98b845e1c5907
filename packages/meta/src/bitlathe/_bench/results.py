"""What a run measured, the figures that follow from it, and its JSON form."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORK = "ik_llama.cpp"
"""It is on no package index, so leads are given both with and without it."""

_VERSION = 1


@dataclass(frozen=True)
class Timing:
    family: str
    kernel: str
    seconds: float
    """The median over the rounds, for one product."""
    spread: float
    """The interquartile range over the median."""
    rounds: int
    weight_bytes: int

    def __post_init__(self) -> None:
        if not 0 < self.seconds < math.inf:
            raise ValueError(f"a time of {self.seconds} seconds")


@dataclass(frozen=True)
class Cell:
    n: int
    k: int
    rows: int
    bits: int
    ours: Timing
    peers: list[Timing]
    declined: dict[str, str]

    @property
    def multiply_adds(self) -> int:
        return self.n * self.k * self.rows

    def fastest(self, without: str | None = None) -> Timing | None:
        peers = (peer for peer in self.peers if peer.family != without)
        return min(peers, key=lambda peer: peer.seconds, default=None)

    def fastest_of(self, family: str) -> Timing | None:
        peers = (peer for peer in self.peers if peer.family == family)
        return min(peers, key=lambda peer: peer.seconds, default=None)

    def lead(self, without: str | None = None) -> float | None:
        peer = self.fastest(without)
        return peer.seconds / self.ours.seconds if peer else None


@dataclass(frozen=True)
class MulCell:
    """The seconds for `torch.mul` of two [rows, k] tensors, with our override and without."""

    rows: int
    k: int
    ours: float
    stock: float

    def __post_init__(self) -> None:
        if not (0 < self.ours < math.inf and 0 < self.stock < math.inf):
            raise ValueError(f"times of {self.ours} and {self.stock} seconds")


@dataclass(frozen=True)
class Results:
    machine: str
    threads: int
    versions: dict[str, str]
    group_size: int | None
    dtype: str
    exact: bool
    working_set: int
    limits: dict[str, float]
    """What the backend measured: `bytes_per_second` and int8 `multiply_adds_per_second`."""
    missing: dict[str, str]
    """How to get each family of peers that was not there."""
    cells: list[Cell]
    mul: list[MulCell] = field(default_factory=list)
    """Empty unless the backend overrides it."""

    @property
    def title(self) -> str:
        group = f"group {self.group_size}" if self.group_size else "one group per row"
        exact = ", exact" if self.exact else ""
        return f"{self.machine}, {self.threads} threads, {group}, {self.dtype}{exact}"

    @property
    def families(self) -> list[str]:
        return sorted({peer.family for cell in self.cells for peer in cell.peers})

    def races(self) -> dict[tuple[int, int, int], list[Cell]]:
        """The cells of every width, by N, K and rows."""
        races: dict[tuple[int, int, int], list[Cell]] = {}
        for cell in self.cells:
            races.setdefault((cell.n, cell.k, cell.rows), []).append(cell)
        return races

    def limit(self, cell: Cell) -> float | None:
        """The seconds that reading the weight or doing the int8 arithmetic needs, if longer."""
        work = {
            "bytes_per_second": cell.ours.weight_bytes,
            "multiply_adds_per_second": cell.multiply_adds,
        }
        if self.exact or not all(name in self.limits for name in work):
            return None
        return max(amount / self.limits[name] for name, amount in work.items())

    def share(self, cell: Cell) -> float | None:
        limit = self.limit(cell)
        return limit / cell.ours.seconds if limit else None

    def figures(self, cells: list[Cell]) -> dict[str, float | None]:
        """Geometric means over those of the cells that have each figure."""
        return {
            "lead": _mean(cell.lead() for cell in cells),
            "lead_without_ik": _mean(cell.lead(FORK) for cell in cells),
            "share_of_limit": _mean(map(self.share, cells)),
        }

    def to_json(self) -> str:
        data = asdict(self)
        for record, cell in zip(data["cells"], self.cells, strict=True):
            record["figures"] = self.figures([cell])
        data["means"] = [
            {"n": n, "k": k, "rows": rows} | self.figures(cells)
            for (n, k, rows), cells in self.races().items()
        ]
        return json.dumps({"version": _VERSION} | data, indent=1)

    @staticmethod
    def load(path: Path) -> Results:
        """Reads the measurements. The figures are worked out afresh."""
        try:
            data = json.loads(path.read_bytes())
            if (version := data.pop("version")) != _VERSION:
                raise ValueError(f"its version is {version!r}, and this release reads {_VERSION}")
            data.pop("means", None)
            if not data["cells"]:
                raise ValueError("it has no cells")
            data["mul"] = [MulCell(**record) for record in data.get("mul", [])]
            return Results(**data | {"cells": [_read_cell(cell) for cell in data["cells"]]})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"bench: {path} is not a file that `bitlathe bench --save` wrote: {error}"
            ) from None


def _read_cell(record: dict[str, Any]) -> Cell:
    record.pop("figures", None)
    ours, peers = record.pop("ours"), record.pop("peers")
    return Cell(ours=Timing(**ours), peers=[Timing(**peer) for peer in peers], **record)


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.geometric_mean(present) if present else None
