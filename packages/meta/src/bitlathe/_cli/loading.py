"""Loading a command's model, with progress on stderr."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

import torch

from bitlathe._cli.output import note, working
from bitlathe._models import cache
from bitlathe._models.sources import ModelSource
from bitlathe.nn._slots import model_bytes
from bitlathe.nn._tensor import QuantizedTensor


def load_quantized(
    source: ModelSource, device: torch.device, dtype: torch.dtype | None, *, keeps: bool = True
) -> Any:
    """With its adapter. `keeps` says that a float model goes through the cache."""
    import bitlathe.transformers  # noqa: F401  (registers the quantizer)

    for key in ("head_bits", "skip", "per_layer"):
        if source.is_quantized and key in source.asked:
            note(
                f"{source.name} is already quantized, so --{key.replace('_', '-')} applies only to "
                "its layers that are still in float"
            )
    source.files()  # a download shows its own progress
    start = time.perf_counter()
    entry = cache.Entry(source, device, note) if keeps and not source.is_quantized else None
    with working("Loading" if source.is_quantized or (entry and entry.exists) else "Quantizing"):
        model = entry.load(dtype) if entry else source.load(device, dtype)
    widths = Counter(p.bits for p in model.parameters() if isinstance(p, QuantizedTensor))
    counts = ", ".join(f"{count} at {bits} bits" for bits, count in widths.most_common())
    note(
        f"{model_bytes(model) / 1e6:,.0f} MB on {device} (weights: {counts or 'all float'}), "
        f"ready in {time.perf_counter() - start:.1f} s"
    )
    return source.adapter.attach(model) if source.adapter else model


def load_float(source: ModelSource, device: torch.device, dtype: torch.dtype | None) -> Any:
    source.files()
    with working("Loading"):
        return source.load_float(device, dtype)
