"""Quantizing a whole model in place, and undoing it."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from bitlathe._base.arguments import check_model
from bitlathe._base.extras import is_pretrained
from bitlathe._families.family import DRAFTER
from bitlathe._models.libraries import is_diffusers, refuse_save_pretrained
from bitlathe._quantizer.budget import check_average
from bitlathe._quantizer.conversion import convert
from bitlathe._quantizer.formats import width_for_average
from bitlathe._quantizer.plan import QuantizeOptions, make_plan
from bitlathe.nn._slots import Slot, model_bytes, replacing, restoring_floats
from bitlathe.nn._tensor import QuantizedTensor


@dataclass(frozen=True)
class Report:
    """What `quantize` did."""

    converted: dict[str, int]
    """The bits of each layer that was quantized."""
    skipped: dict[str, str]
    """Why each other layer or matrix was left as it was."""
    bytes_before: int
    """The size of the model's parameters and buffers, with shared ones counted once."""
    bytes_after: int
    notes: dict[str, str] = field(default_factory=dict)
    """Where a layer's calibration or measurement fell short, and what was done instead."""

    @property
    def bytes_saved(self) -> int:
        return self.bytes_before - self.bytes_after

    def __str__(self) -> str:
        widths = sorted(self.converted.values())
        counts = ", ".join(f"{widths.count(bits)} at {bits} bits" for bits in dict.fromkeys(widths))
        lines = [
            f"converted {counts or 'nothing'}: {self.bytes_before / 1e6:,.1f} MB -> "
            f"{self.bytes_after / 1e6:,.1f} MB, {self.bytes_saved / 1e6:,.1f} MB saved"
        ]
        for verb, reasons in (("skipped", self.skipped), ("note on", self.notes)):
            for reason in dict.fromkeys(reasons.values()):
                first, *others = (name for name, why in reasons.items() if why == reason)
                more = f" and {len(others)} more" if others else ""
                lines.append(f"{verb} {first or 'the model'}{more}: {reason}")
        return "\n".join(lines)


Report.__module__ = "bitlathe._models"  # the path in pickles


def quantize(
    model: nn.Module,
    *,
    bits: int = 4,
    group_size: int | None = 64,
    head_bits: int | None = None,
    skip: Iterable[str] = (),
    per_layer: Mapping[str, int] | None = None,
    average_bits: float | None = None,
    calibration: Iterable[Any] | Literal["self"] | None = None,
    exact: bool = False,
    scale_bits: int = 16,
    format: Literal["gguf", "mlx", "compressed-tensors"] | None = None,
    gguf_type: str | None = None,
) -> Report:
    """Quantizes a model's linear layers, embeddings and fused experts in place.

    `head_bits` is for embeddings and the output head, and defaults to `max(bits, 6)`. `skip` and
    the keys of `per_layer`, whose values are bits, are module names or glob patterns. Tied weights
    stay tied and hooks stay in place. If anything fails, the model is left as it was.

    `calibration` gives better weights in the same format. It is an iterable of the model's inputs,
    or "self", with which a language model samples its own. `average_bits` takes the place of
    `bits`: each layer gets the width that its measured sensitivity calls for, and the mean over
    the weights, without the head and embeddings, is at most this.

    `scale_bits=8` halves what the groups' scales and offsets take. `format` rounds onto the grid
    of another tool's files, so that `save` can write them exactly. `gguf_type` is one of
    llama.cpp's types or mixes, such as "Q4_0" or "Q4_K_M", and sets the bits and the group size.
    """
    check_model("quantize", model)
    if average_bits is not None:
        average_bits = check_average("quantize", average_bits)
        bits = width_for_average(average_bits, format, gguf_type)
    settings = QuantizeOptions(
        bits, group_size, head_bits, skip, per_layer, exact, scale_bits, format, gguf_type
    )
    plan, bytes_before = make_plan(model, settings), model_bytes(model)
    widths = settings.rules().widths
    # No input of the model's reaches its drafter, so that is only rounded.
    drafting = [target for target in plan.targets if target.slots[0].key.startswith(DRAFTER)]
    drafting *= is_pretrained(model)
    running = [target for target in plan.targets if not any(target is it for it in drafting)]
    weights, notes = convert(model, running, widths, calibration, average_bits)
    weights += convert(model, drafting, widths, None, None).weights if drafting else []
    changes: list[tuple[Slot, Tensor]] = []
    converted: dict[str, int] = {}
    for target, weight in zip(running + drafting, weights, strict=True):
        dtype = target.slots[0].tensor.dtype
        tensor = QuantizedTensor._wrap(weight, dtype, transposed=target.transposed, exact=exact)
        changes += [(slot, tensor._as_parameter()) for slot in target.slots]
        converted |= {slot.name: weight.bits for slot in target.slots}
    with replacing(changes) as undo:
        mark_quantized(model, vars(settings), undo)
        report = Report(converted, plan.skipped, bytes_before, model_bytes(model), notes)
    if not converted:
        warnings.warn(f"bitlathe.quantize {report}", stacklevel=2)
    return report


def dequantize(model: nn.Module) -> None:
    """Turns a model's quantized layers back into float ones, which can be trained, in place."""
    check_model("dequantize", model)
    with restoring_floats(model):
        for module in filter(is_diffusers, model.modules()):
            vars(module).pop("save_pretrained", None)
        if "bitlathe.transformers" in sys.modules:
            from bitlathe.transformers._marks import unmark

            unmark(model)


def mark_quantized(model: nn.Module, settings: Mapping[str, Any] | None, undo: ExitStack) -> None:
    """Without this, `save_pretrained` would write a folder that does not say it is quantized."""
    has_weights = any(isinstance(tensor, QuantizedTensor) for tensor in model.parameters())
    if has_weights and is_pretrained(model):
        from bitlathe.transformers._quantizer import mark

        mark(model, settings, undo)
    elif has_weights:
        if is_diffusers(model) and "save_pretrained" not in vars(model):
            undo.callback(vars(model).pop, "save_pretrained")
            vars(model)["save_pretrained"] = refuse_save_pretrained
        for child in model.children():
            mark_quantized(child, settings, undo)
