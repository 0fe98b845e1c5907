"""Fusing a checkpoint's experts as the model holds them: `gate_up_proj` and `down_proj`."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import nn

from bitlathe._conversion.arranging import concatenate, select, stack
from bitlathe._conversion.entry import Entry
from bitlathe_core.errors import CheckpointError

# How tools name one expert's layer, once they have split a fused module into linear ones.
_ONE_BY_ONE = ("{index}.{part}_proj", "{part}_projs.{index}", "{part}_proj.{index}")


def with_fused_experts(entries: Mapping[str, Entry], model: nn.Module) -> dict[str, Entry]:
    fused = dict(entries)
    for key, tensor in model.named_parameters():
        match = re.fullmatch(r"(.*)\.(gate_up|up|down)_proj(_bias)?", key)
        if not match or key in fused:
            continue
        module, part, bias = match.groups("")
        if whole := _take(fused, module, part, bias, len(tensor)):
            fused[key] = whole
        elif part == "gate_up" and (gate := _take(fused, module, "gate", bias, len(tensor))):
            if not (up := _take(fused, module, "up", bias, len(tensor))):
                raise CheckpointError(f"{gate.file} has the gate half of {key}, and no up half")
            whole = concatenate(key, [gate, up], 1)
            if not getattr(model.get_submodule(module), "is_concatenated", True):
                whole = select(whole, torch.arange(whole.shape[1]).view(2, -1).T.flatten(), 1)
            fused[key] = whole
    return fused


def _take(entries: dict[str, Entry], module: str, part: str, bias: str, count: int) -> Entry | None:
    """Removes one projection of all the experts."""
    if (name := f"{module}.{part}_proj{bias}") in entries:
        return entries.pop(name)
    attribute = "bias" if bias else "weight"
    for pattern in _ONE_BY_ONE:
        names = [f"{module}.{pattern.format(index=i, part=part)}.{attribute}" for i in range(count)]
        present = [each in entries for each in names]
        if any(present) and not all(present):
            file, missing = entries[names[present.index(True)]].file, present.index(False)
            raise CheckpointError(f"{file} lacks expert {missing}'s {part} projection in {module}")
        if any(present):
            return stack(name, [entries.pop(each) for each in names])
    return None
