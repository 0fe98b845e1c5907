"""PyTorch models with 1- to 8-bit weights, fast, on whatever hardware is there."""

import sys as _sys
from importlib import import_module as _import_module
from pathlib import PurePath as _PurePath
from typing import TYPE_CHECKING as _TYPE_CHECKING

from bitlathe._base.version import VERSION as _VERSION
from bitlathe_core.errors import BitlatheError, CheckpointError, FallbackWarning, NoBackendError

__version__ = _VERSION or "unknown"

__all__ = [
    "BitlatheError",
    "CheckpointError",
    "Engine",
    "FallbackWarning",
    "LibraryNotFound",
    "NoBackendError",
    "QuantizedWeight",
    "backends",
    "dequantize",
    "enable_overrides",
    "explain",
    "linear",
    "load",
    "matmul",
    "mul",
    "nn",
    "override",
    "quantize",
    "quantize_weight",
    "save",
    "scaled_matmul",
    "use",
]

# Importing these registers the operators and classes that torch needs to open users' files.
_EAGER_NAMES = {
    "QuantizedWeight": "bitlathe._weight.weight",
    "backends": "bitlathe._backends.choice",
    "linear": "bitlathe._operators.linear",
    "matmul": "bitlathe._operators.matmul",
    "mul": "bitlathe._operators.mul",
    "quantize_weight": "bitlathe._weight.rounding",
    "scaled_matmul": "bitlathe._operators.scaled_matmul",
    "use": "bitlathe._backends.choice",
}
# The others are imported when first named, which keeps `import bitlathe` quick.
_NAMES = _EAGER_NAMES | {
    "BitlatheConfig": "bitlathe.transformers",
    "Engine": "bitlathe._chat.engine",
    "LibraryNotFound": "bitlathe_core",
    "dequantize": "bitlathe._models.quantizing",
    "enable_overrides": "bitlathe._backends.overrides",
    "explain": "bitlathe._decoder.explain",
    "load": "bitlathe._models.loading",
    "override": "bitlathe._backends.overrides",
    "quantize": "bitlathe._models.quantizing",
    "save": "bitlathe._models.saving",
}
_MODULES = ("compat", "distributed", "nn")


def _is_the_command() -> bool:
    """Whether this process is `bitlathe ...` or `python -m bitlathe ...`."""
    program = _sys.argv[0] if _sys.argv else ""
    if program == "-m":  # Python has yet to find the module, whose name precedes its arguments
        program = _sys.orig_argv[-len(_sys.argv)].removeprefix("-m")
    return _PurePath(program).name in ("bitlathe", "bitlathe.exe")


if _TYPE_CHECKING:
    from bitlathe import compat as compat
    from bitlathe import distributed as distributed
    from bitlathe import nn
    from bitlathe._backends.choice import backends, use
    from bitlathe._backends.overrides import enable_overrides, override
    from bitlathe._chat.engine import Engine
    from bitlathe._decoder.explain import explain
    from bitlathe._models.loading import load
    from bitlathe._models.quantizing import dequantize, quantize
    from bitlathe._models.saving import save
    from bitlathe._operators.linear import linear
    from bitlathe._operators.matmul import matmul
    from bitlathe._operators.mul import mul
    from bitlathe._operators.scaled_matmul import scaled_matmul
    from bitlathe._weight.rounding import quantize_weight
    from bitlathe._weight.weight import QuantizedWeight
    from bitlathe.transformers import BitlatheConfig as BitlatheConfig
    from bitlathe_core import LibraryNotFound
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _import_module(f"bitlathe.{name}")
        if name not in _NAMES:
            raise AttributeError(f"module 'bitlathe' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_NAMES[name]), name)
        return value

    # Each command imports what it needs, so that `bitlathe --help` does not wait for torch.
    if not _is_the_command():
        for _name in ("nn", *_EAGER_NAMES):
            __getattr__(_name)


def __dir__() -> list[str]:
    return __all__
