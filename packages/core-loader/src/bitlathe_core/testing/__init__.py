"""The conformance suite, which every backend passes. It needs pytest and numpy."""

from bitlathe_core.testing._suite import Conformance

__all__ = ["Conformance"]
