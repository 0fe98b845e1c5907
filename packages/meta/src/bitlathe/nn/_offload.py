"""Offloading by accelerate, whose hooks fetch each parameter from a state dict when it is needed.

A quantized parameter is several tensors there, so its hook gets a map that puts them together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from bitlathe._weight.weight import QuantizedWeight
from bitlathe.nn._state import SUFFIXES, Header, from_tensors
from bitlathe.nn._tensor import QuantizedTensor


class _Weights(Mapping[str, Tensor]):
    def __init__(self, module: torch.nn.Module, stored: Mapping[str, Tensor]) -> None:
        self.parameters = module._parameters
        self.stored = stored
        self.sources: dict[str, Callable[[], QuantizedWeight]] = {}

    def __getitem__(self, name: str) -> Tensor:
        old = self.parameters.get(name)
        if not isinstance(old, QuantizedTensor):
            return self.stored[name]
        if name in self.sources:
            return old._like(self.sources[name]())
        if not _has(self.stored, name + ".codes"):
            return self.stored[name]
        parts = {name + s: self.stored[name + s] for s in SUFFIXES if _has(self.stored, name + s)}
        return old._like(from_tensors(name, Header.of(old), parts))

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def _has(stored: Any, name: str) -> bool:
    """Looks behind accelerate's PrefixedDataset, in which `in` would read the tensor."""
    if hasattr(stored, "dataset"):
        return _has(stored.dataset, stored.prefix + name)
    return name in getattr(stored, "all_keys", stored)


def _offloading_hooks(hook: Any) -> list[Any]:
    if hasattr(hook, "hooks"):
        return [found for inner in hook.hooks for found in _offloading_hooks(inner)]
    return [hook] if getattr(hook, "offload", False) else []


def adapt(module: torch.nn.Module, hook: Any) -> None:
    for found in _offloading_hooks(hook):
        if not isinstance(found.weights_map, _Weights):
            found.weights_map = _Weights(module, found.weights_map)


def is_offloaded(module: torch.nn.Module) -> bool:
    return bool(_offloading_hooks(getattr(module, "_hf_hook", None)))


def set_source(module: torch.nn.Module, name: str, source: Callable[[], QuantizedWeight]) -> None:
    """Has an offloaded module call `source` for one of its quantized parameters."""
    adapt(module, module._hf_hook)
    for hook in _offloading_hooks(module._hf_hook):
        hook.weights_map.sources[name] = source


def fetch(module: torch.nn.Module, name: str) -> Tensor:
    """The values of an offloaded module's parameter."""
    values: Tensor = _offloading_hooks(module._hf_hook)[0].weights_map[name]
    return values
