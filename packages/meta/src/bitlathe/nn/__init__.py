"""Layers with quantized weights, which stand in for torch's own."""

from bitlathe.nn._layers import Embedding, Linear

__all__ = ["Embedding", "Linear"]
