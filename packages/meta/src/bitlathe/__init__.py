"""PyTorch models with 1- to 8-bit weights, fast, on whatever hardware is there."""

import importlib
from typing import Any

_HOMES = {
    "bitlathe_core.errors": "BitlatheError CheckpointError NoBackendError FallbackWarning",
    "bitlathe_core": "LibraryNotFound",
    "bitlathe._choice": "backends explain use",
    "bitlathe._dense": "matmul mul scaled_matmul",
    "bitlathe._overrides": "enable_overrides override",
    "bitlathe._weight": "QuantizedWeight",
    "bitlathe._rounding": "quantize_weight",
    "bitlathe._linear": "linear",
    "bitlathe._models": "quantize dequantize",
    "bitlathe._checkpoint": "load save",
    "bitlathe.transformers": "BitlatheConfig",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "distributed", "compat"):
        return importlib.import_module(f"bitlathe.{name}")
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(module), name)
    raise AttributeError(name)
