"""Lets programs that were written for other libraries run on bitlathe's kernels."""

from bitlathe.compat._torchao import register_torchao_ops

__all__ = ["register_torchao_ops"]
