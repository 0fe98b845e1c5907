"""The kernels of _device/: the file that each is in, and the struct that it takes."""

from __future__ import annotations

from struct import Struct

import torch

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.int8: 4}
"""The enum Type of _device/ptx.cuh."""
ACTIVATIONS = {"silu": 0, "gelu_tanh": 1, "sigmoid": 2, "identity": 3}
"""The enum Activation of _device/step.cuh."""

EXPERTS_PER_LAUNCH = 256
PROJECTIONS_PER_LAUNCH = 4

_WEIGHT, _FORMAT = "P 3Q 3I f ", "6i "
_LINEAR = f"PPP {_WEIGHT} 5I 2i f "
_COLUMNS, _VECTOR, _LAYER, _PLACE = "P 2I ", "P i 4x ", "Q 4I ", "3Q "
_PROJECT = f"P {_LINEAR * PROJECTIONS_PER_LAUNCH} {PROJECTIONS_PER_LAUNCH}I"
_ATTEND = f"P {_COLUMNS * 2} {_VECTOR} P {_LAYER} 2I 2f"
_PAIRS = f"PPP {_COLUMNS * 2} I 2i 2f"

_KERNELS = {
    "linear": {"linear": _LINEAR},
    "experts": {"experts": f"{EXPERTS_PER_LAUNCH}P P {_LINEAR} 2I"},
    "dequantize": {"dequantize": f"P {_WEIGHT}"},
    "embedding": {"embedding": f"PP {_WEIGHT} Q {_FORMAT} i"},
    "rescale": {"rescale": "5P 4I 3i f"},
    "project": {"project": _PROJECT},
    "routed": {"routed": f"PP {_LINEAR}"},
    "floats": {"project_floats": _PROJECT, "routed_floats": f"PP {_LINEAR}"},
    "rows": {
        "copy_rows": "5P 3I 2i",
        "embed": f"P {_COLUMNS} {_WEIGHT} {_FORMAT}",
        "rms_norm": f"P {_COLUMNS * 2} {_VECTOR} I 2f",
        "rope": f"P {_COLUMNS} 2I",
        "temperature": f"P {_COLUMNS} q f",
        "gate": f"P {_COLUMNS * 3} i",
        "scale": f"P {_COLUMNS * 2} {_VECTOR} I f i",
        "gather": f"P {_COLUMNS * 2} 2I",
        "clear_padding": f"P {_COLUMNS}",
        "cap_logits": f"P {_COLUMNS} f",
    },
    "attention": {"remember": f"P {_COLUMNS * 2} {_LAYER}", "attend": _ATTEND, "merge": _ATTEND},
    "recurrent": {
        "convolve": f"P {_COLUMNS * 2} {_VECTOR * 2} {_PLACE} I i",
        "delta_rule": f"P {_COLUMNS * 6} {_VECTOR * 2} {_PLACE} 2I",
    },
    "routing": {
        "route": f"P {_COLUMNS} {_VECTOR * 2} P I 2i 2f",
        "sort_choices": "PPP 4I",
        "spread": _PAIRS,
        "gate_pairs": _PAIRS,
        "combine": _PAIRS,
    },
}

FILES = {kernel: file for file, kernels in _KERNELS.items() for kernel in kernels}
ARGUMENTS = {
    kernel: Struct(f"{fields} 0Q")  # padded as C pads it
    for kernels in _KERNELS.values()
    for kernel, fields in kernels.items()
}
