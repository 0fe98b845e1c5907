"""What a model takes once a command has loaded it, told from its config and its headers."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from bitlathe._base.extras import is_pretrained
from bitlathe._base.memory import most_bytes, size_text
from bitlathe._conversion.entry import Checkpoint, Kind
from bitlathe._families.family import DRAFTER
from bitlathe._formats.additions import add_drafter
from bitlathe._formats.tensors import FLOATS, Tensors
from bitlathe._models.skeleton import skeleton
from bitlathe._quantizer.plan import QuantizeOptions, make_plan

_FACTORS = re.compile(r"(scales?|scale_inv|scale_2|offsets|biases|absmax|SCB)$")


class Size(NamedTuple):
    packed_bytes: int
    floats: int
    """The values that stay floats."""

    def on(self, device: torch.device) -> int:
        """The commands compute in float32 on a CPU, and otherwise in 16 bits."""
        return self.packed_bytes + self.floats * (4 if device.type == "cpu" else 2)


def stored_tensors(checkpoint: Checkpoint) -> Tensors | None:
    """The table of a folder's safetensors, whose values stay where they are."""
    names = [name for name in checkpoint.files if name.endswith(".safetensors")]
    return Tensors([checkpoint.folder.open(name) for name in names]) if names else None


def empty_model(checkpoint: Checkpoint, tensors: Tensors | None) -> Any:
    """The model on the meta device, with the drafter that a float checkpoint has."""
    model = skeleton(checkpoint, None)
    if is_pretrained(model):
        model.tie_weights()
    if tensors and not checkpoint.entries and any(key.startswith(DRAFTER) for key in tensors.left):
        add_drafter(model, tensors.with_rest(()))
    return model


def size_of(checkpoint: Checkpoint, settings: QuantizeOptions, model: Any = None) -> Size:
    """A float model counts as `settings` would quantize it. `model` is its `empty_model`."""
    if checkpoint.is_float:
        return _planned(empty_model(checkpoint, None) if model is None else model, settings)
    sizes: Counter[bool] = Counter()
    for entry in checkpoint.entries.values():
        sizes[not entry.kind] += _bytes(entry.kind, entry.shape)
    tensors = None if checkpoint.entries else stored_tensors(checkpoint)
    for name, stored in tensors.left.items() if tensors else ():
        is_float = stored.dtype in FLOATS and not _FACTORS.search(name)
        sizes[is_float] += math.prod(stored.shape) if is_float else stored.nbytes
    return Size(sizes[False], sizes[True])


def _bytes(kind: Kind | None, shape: tuple[int, ...]) -> int:
    if kind is None:
        return math.prod(shape)
    return math.prod(shape[:-2]) * sum(kind.info(shape).stored_bytes)


def _planned(model: Any, settings: QuantizeOptions) -> Size:
    packed, floats = 0, sum(tensor.numel() for tensor in model.parameters())
    for target in make_plan(model, replace(settings, skip=(), per_layer=None)).targets:
        tensor, scheme = target.slots[0].tensor, target.scheme
        *experts, n, k = (tensor.mT if target.transposed else tensor).shape
        packed += math.prod(experts) * sum(scheme.info(n, k).stored_bytes)
        floats -= tensor.numel()
    return Size(packed, floats)


def check_fits(command: str, name: str, size: Size) -> None:
    """Refuses a model that neither the host nor an accelerator could hold, even if it were idle."""
    host = torch.device("cpu")
    if size.on(host) <= (most := most_bytes(host)):
        return
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or size.on(device) > most_bytes(device):
        raise ValueError(
            f"{command}: {name} would take {size_text(size.on(host))} of memory, and this machine "
            f"has {size_text(most)}; choose a smaller model, or fewer bits: `bitlathe show {name}` "
            "lists its files"
        )
