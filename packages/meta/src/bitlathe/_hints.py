"""The backends that bitlathe knows by name, and what to say when one is not installed."""

from __future__ import annotations

from typing import NamedTuple


class Hint(NamedTuple):
    devices: tuple[str, ...]
    """The torch device types that would be slow without it."""
    install: str
    """The command that installs or repairs its wheel."""


HINTS = {
    "cpu": Hint(("cpu",), "pip install --force-reinstall ./packages/cpu  # in a clone of bitlathe"),
    "cuda": Hint(("cuda",), 'pip install ".[cuda]"  # in a clone of bitlathe'),
    "cutedsl": Hint((), 'pip install ".[cutedsl]"  # in a clone of bitlathe'),
    "mps": Hint(("mps",), 'pip install ".[mps]"  # in a clone of bitlathe'),
    "ascend": Hint(("npu",), 'pip install ".[ascend]"  # in a clone of bitlathe'),
    "arrayfire": Hint((), 'pip install ".[arrayfire]"  # in a clone of bitlathe'),
}
