"""FP8, as transformers, DeepSeek and FBGEMM store it.

weight                            E4M3 or E5M2
weight_scale_inv or weight_scale  multiplies it, whatever the name; for a tensor, row or block
"""

from __future__ import annotations

from collections.abc import Iterator

from bitlathe._conversion.entry import Entry
from bitlathe._conversion.settings import Settings
from bitlathe._formats import small_floats
from bitlathe._formats.tensors import Tensors


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    rows, columns = settings.integers("weight_block_size", 2, default=[128, 128])
    tensors.drop_activation_scales()
    for suffix in ("_scale_inv", "_scale"):
        for name in tensors.layers(suffix):
            if name in tensors.left:  # a model may have a parameter of its own with such a name
                codes, scales = (
                    tensors.take(name, small_floats.FP8),
                    tensors.left.pop(name + suffix),
                )
                yield name, small_floats.fp8(codes, scales, (rows, columns))
