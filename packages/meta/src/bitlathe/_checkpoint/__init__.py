"""Saving and loading quantized models as folders of safetensors files."""

from bitlathe._checkpoint.loading import load
from bitlathe._checkpoint.saving import save

__all__ = ["load", "save"]
