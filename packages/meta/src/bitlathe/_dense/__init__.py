"""The operators on plain tensors."""

from bitlathe._dense._matmul import matmul
from bitlathe._dense._mul import mul
from bitlathe._dense._scaled_matmul import scaled_matmul

__all__ = ["matmul", "mul", "scaled_matmul"]
