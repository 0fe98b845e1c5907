"""A transformers cache whose keys and values lie in pages.

A DynamicCache takes this class in place when the decoder first fills it. Whatever then asks for its
`layers` turns it back into an ordinary one, so all code that takes a cache keeps working.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from bitlathe._decoder.guard import Declined
from bitlathe._decoder.pages import Pages, reserve
from bitlathe._decoder.plan import ModelPlan


@dataclass
class Contents:
    rows: list[Pages]
    length: int
    firsts: list[int]
    """The first position that each layer holds. A sliding one may have dropped some."""
    windows: list[int | None]
    """Those of the model that filled it."""
    dtype: torch.dtype


def _of_empty_layers(name: str) -> Any:
    """An attribute of DynamicCache that does not depend on what the layers hold."""

    def get(cache: PagedCache) -> Any:
        shell = object.__new__(DynamicCache)
        shell.__dict__ = vars(cache)
        return getattr(shell, name)

    return property(get)


class PagedCache(DynamicCache):
    _contents: Contents

    is_compileable = False
    is_initialized = True
    is_croppable = _of_empty_layers("is_croppable")
    is_dummy = _of_empty_layers("is_dummy")
    is_linear = _of_empty_layers("is_linear")
    is_sliding = _of_empty_layers("is_sliding")
    is_recording_past = _of_empty_layers("is_recording_past")
    activate_past_recording = _of_empty_layers("activate_past_recording")
    get_max_length = _of_empty_layers("get_max_length")
    get_recurrent_states_to_keep = _of_empty_layers("get_recurrent_states_to_keep")

    @property
    def layers(self) -> Any:
        return self._spill().layers

    @layers.setter
    def layers(self, layers: Any) -> None:
        self._spill().layers = layers

    def __len__(self) -> int:
        return len(self._contents.firsts)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._contents.length if layer_idx < len(self) else 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if layer_idx >= len(self):
            return query_length, 0
        layer, length = vars(self)["layers"][layer_idx], self._contents.length
        offset = max(0, length + 1 - layer.sliding_window) if layer.is_sliding else 0
        return length - offset + query_length, offset

    def crop(self, tokens_to_remove: int) -> None:
        contents = self._contents
        if tokens_to_remove > 0 or any(contents.firsts):
            self._spill().crop(tokens_to_remove)
        else:
            contents.length = max(0, contents.length + int(tokens_to_remove))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(len(self._contents.rows))
        self.batch_select_indices(rows.repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        contents = self._contents
        chosen = torch.arange(len(contents.rows))[indices]
        if chosen.ndim != 1 or not len(chosen):
            self._spill().batch_select_indices(indices)
            return
        rows: list[Pages] = []
        for row in (contents.rows[index] for index in chosen.tolist()):
            rows.append(row.fork(contents.length) if row in rows else row)
        contents.rows = rows

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedCache:
        other, contents = object.__new__(PagedCache), self._contents
        rows = [row.fork(contents.length) for row in contents.rows]
        memo[id(contents)] = replace(contents, rows=rows)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._spill().__reduce_ex__(protocol)

    def _spill(self) -> Any:
        """Makes this an ordinary cache again."""
        contents, layers = self._contents, vars(self)["layers"]
        length, filled = contents.length, []
        for index, (layer, first) in enumerate(zip(layers, contents.firsts, strict=True)):
            if layer.is_sliding and not getattr(layer, "record_past", False):
                first = max(first, length + 1 - layer.sliding_window)
            states = [row.read(index, first, length) for row in contents.rows]
            filled.append(torch.stack(states, dim=1).to(contents.dtype))
        for layer, (keys, values) in zip(layers, filled, strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys.clone(), values.clone()
            if layer.is_sliding:
                layer.cumulative_length = length
        del self._contents
        self.__class__ = DynamicCache  # type: ignore[assignment]
        return self


def empty_contents(plan: ModelPlan, batch: int) -> Contents:
    rows = [plan.new_pages() for _ in range(batch)]
    return Contents(rows, 0, [0] * len(plan.windows), plan.windows, plan.dtype)


def contents_of(cache: Any, plan: ModelPlan, batch: int) -> Contents:
    """Moves a cache into pages, unless it is there. Raises Declined if it cannot be."""
    if type(cache) is PagedCache:
        held = cache._contents
        if (len(held.rows), held.rows[0].shape, held.windows, held.dtype) == (
            (batch, plan.cache_shape, plan.windows, plan.dtype)
        ):
            return held
        cache._spill()
    if type(cache) is not DynamicCache or cache.offloading:
        raise Declined(f"the cache is {'offloaded' if cache.offloading else type(cache).__name__}")
    layers: list[Any] = cache.layers
    if not layers and cache.layer_class_to_replicate is DynamicLayer:
        layers = [DynamicLayer() for _ in plan.windows]
    contents = _copy_in(layers, plan, batch)
    for layer in layers:
        layer.keys = layer.values = None
    vars(cache).update(layers=layers, _contents=contents)
    cache.__class__ = PagedCache
    return contents


def _copy_in(layers: list[Any], plan: ModelPlan, batch: int) -> Contents:
    if len(layers) != len(plan.windows) or not all(map(_suits, layers, plan.windows)):
        raise Declined("the cache's layers are not those of this model")
    contents = empty_contents(plan, batch)
    lengths = {layer.get_seq_length() for layer in layers}
    if lengths == {0}:
        return contents
    length, (_, heads, head_dim) = max(lengths), plan.cache_shape
    if len(lengths) > 1:
        raise Declined("the cache's layers differ in length")
    contents.length = length
    contents.firsts = [length - layer.keys.shape[-2] for layer in layers]
    for layer, first, window in zip(layers, contents.firsts, plan.windows, strict=True):
        expected = (batch, heads, length - first, head_dim), plan.dtype, plan.device
        if not 0 <= first <= max(0, length + 1 - (window or length + 1)) or any(
            (it.shape, it.dtype, it.device) != expected for it in (layer.keys, layer.values)
        ):
            raise Declined("the cache's tensors are not those of this model and batch")
    is_narrow = all(_fits_float16(it) for layer in layers for it in (layer.keys, layer.values))
    for row in [] if is_narrow else contents.rows:
        row.widen()
    reserve([(row, 0, length) for row in contents.rows])
    for index, (layer, first) in enumerate(zip(layers, contents.firsts, strict=True)):
        for row, keys, values in zip(contents.rows, layer.keys, layer.values, strict=True):
            row.write(index, first, keys, values)
    return contents


def _suits(layer: Any, window: int | None) -> bool:
    if type(layer) is DynamicSlidingWindowLayer:
        return bool(layer.sliding_window == window)
    return type(layer) is DynamicLayer


def _fits_float16(states: Tensor) -> bool:
    sizes = states.abs().amax(-1)
    return bool(((sizes < 6e4) & ((sizes > 1e-3) | (sizes == 0))).all())
