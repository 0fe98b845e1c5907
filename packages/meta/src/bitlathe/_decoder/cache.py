"""A transformers cache whose contents lie in pages.

A DynamicCache takes this class in place when the decoder first fills it. Whatever then asks for its
`layers` turns it back into an ordinary one, so all code that takes a cache keeps working.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from bitlathe._decoder import copying
from bitlathe._decoder.plans import BackbonePlan
from bitlathe._engine.state import PagedState
from bitlathe._families.guard import Declined
from bitlathe_core.decoder import DeltaRule


class Contents:
    def __init__(self, plan: BackbonePlan, batch: int, layers: list[Any] | None = None) -> None:
        self.rows, self.layers = plan.new_states(batch), layers or []
        self.shape, self.owned, self.dtype = plan.shape, plan.description.cache_layers, plan.dtype
        self._rules = {it.layer: it for it in plan.program.operations if isinstance(it, DeltaRule)}
        self.shortest = 0
        """The least length to crop to, where a sliding layer came with its first tokens dropped."""
        self._earlier: list[list[PagedState]] = []
        """The rows before each step since the last crop, if recurrent layers record their past."""

    @property
    def length(self) -> int:
        return self.rows[0].length

    def before_step(self, tokens: int) -> int:
        """Returns how many of the tokens a later `crop` may take back."""
        if not self.shape.recurrent_bytes:
            return 0
        recording = [it for it in self.layers if getattr(it, "record_past", False)]
        if not recording:
            return 0
        self._earlier.append([row.fork(row.length) for row in self.rows])
        kept: int = max(getattr(it, "recurrent_states_to_keep", 0) for it in recording)
        # Without a matrix, transformers can take back any number of tokens.
        return min(tokens - 1, kept) if self._rules else tokens - 1

    def crop(self, length: int) -> bool:
        """Returns False if it cannot."""
        for rows in (self.rows, *reversed(self._earlier)):
            if length >= self.shortest and rows[0].can_return_to(length):
                self.rows, self._earlier = rows, []
                for row in rows:
                    row.truncate(length)
                return True
        return False

    def select(self, indices: list[int]) -> None:
        def chosen(rows: list[PagedState]) -> list[PagedState]:
            firsts = {index: place for place, index in reversed(list(enumerate(indices)))}
            return [
                rows[index] if firsts[index] == place else rows[index].fork(rows[index].length)
                for place, index in enumerate(indices)
            ]

        self.rows, self._earlier = chosen(self.rows), list(map(chosen, self._earlier))

    def __deepcopy__(self, memo: dict[int, Any]) -> Contents:
        other = copy.copy(self)
        other.layers = copy.deepcopy(self.layers, memo)
        other.rows, *other._earlier = (
            [row.fork(row.length) for row in rows] for rows in (self.rows, *self._earlier)
        )
        return other

    def spill(self) -> None:
        """Fills the ordinary layers."""
        copying.copy_out(self.layers, self.owned, self.rows, self.dtype, self._rules)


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
        return len(self._contents.layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._contents.length if layer_idx < len(self) else 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if layer_idx >= len(self):
            return query_length, 0
        layer, length = vars(self)["layers"][layer_idx], self._contents.length
        slides = getattr(layer, "is_sliding", False)
        offset = max(0, length + 1 - layer.sliding_window) if slides else 0
        return length - offset + query_length, offset

    def crop(self, tokens_to_remove: int) -> None:
        contents, count = self._contents, int(tokens_to_remove)
        if count <= 0 and contents.crop(max(0, contents.length + count)):
            return
        if count < 0 and contents.shape.recurrent_bytes:
            raise RuntimeError(
                f"the cache's recurrent layers cannot take back {-count} tokens; call "
                "activate_past_recording before the step"
            )
        self._spill().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(len(self._contents.rows))
        self.batch_select_indices(rows.repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        contents = self._contents
        chosen = torch.arange(len(contents.rows), device=getattr(indices, "device", None))[indices]
        if chosen.ndim != 1 or not len(chosen):
            self._spill().batch_select_indices(indices)
            return
        contents.select(chosen.tolist())

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedCache:
        other = object.__new__(PagedCache)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._spill().__reduce_ex__(protocol)

    def _spill(self) -> Any:
        """Makes this an ordinary cache again."""
        self._contents.spill()
        del self._contents
        self.__class__ = DynamicCache  # type: ignore[assignment]
        return self


def contents_of(cache: Any, plan: BackbonePlan, batch: int) -> Contents:
    """Moves a cache into pages, unless it is there. Raises Declined if it cannot be."""
    owned = plan.description.cache_layers
    if type(cache) is PagedCache:
        held = cache._contents
        ours = batch, plan.shape, plan.dtype, plan.device
        if (len(held.rows), held.shape, held.dtype, held.rows[0].pool.device) == ours:
            return held
        cache._spill()
    if type(cache) is not DynamicCache or cache.offloading:
        raise Declined(f"the cache is {'offloaded' if cache.offloading else type(cache).__name__}")
    layers: list[Any] = cache.layers
    if not layers and cache.layer_class_to_replicate is DynamicLayer:
        layers = [DynamicLayer() for _ in owned]
    copying.check_kinds(layers, plan.shape, owned)
    contents = Contents(plan, batch, layers)
    contents.shortest = copying.copy_in(layers, owned, contents.rows, plan.dtype)
    copying.empty(layers)
    vars(cache).update(layers=layers, _contents=contents)
    cache.__class__ = PagedCache
    return contents
