"""Copies between paged states and the layers of one of transformers' caches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import cache_utils

from bitlathe._backends.reference_decoder import delta_update
from bitlathe._engine.state import PagedState
from bitlathe._families.guard import Declined
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import PAGE


def check_kinds(layers: list[Any], shape: ops.CacheShape, owned: list[range]) -> None:
    def suits(layer: Any, own: range) -> bool:
        if not own:
            return type(layer) is cache_utils.DummyLayer
        if not isinstance(state := shape.layers[own[0]], ops.KeysValues):
            return type(layer) is cache_utils.LinearAttentionLayer and layer.number_of_states == 1
        if type(layer) is cache_utils.DynamicSlidingWindowLayer:
            return bool(layer.sliding_window == state.window)
        return type(layer) is cache_utils.DynamicLayer

    if len(layers) != len(owned) or not all(map(suits, layers, owned)):
        raise Declined("the cache's layers are not those of this model")


def copy_in(layers: list[Any], owned: list[range], rows: list[PagedState], dtype: Any) -> int:
    """Fills empty states, and returns the shortest length that they could return to."""
    lengths = {int(layer.get_seq_length()) for layer, own in zip(layers, owned, strict=True) if own}
    if len(lengths) > 1:
        raise Declined("the cache's layers differ in length")
    if not (length := max(lengths, default=0)):
        return 0
    for row in rows:
        row.reserve(length)
        row.advance(length)
    shape, shortest = rows[0].shape, 0
    for layer, own in zip(layers, owned, strict=True):
        for index in own:
            if isinstance(state := shape.layers[index], ops.KeysValues):
                first = length - layer.keys.shape[-2]
                sizes = state.heads, length - first, state.head_dim
                tensors = [_checked(it, rows, sizes, dtype) for it in (layer.keys, layer.values)]
                if not 0 <= first <= max(0, length + 1 - (state.window or length + 1)):
                    raise Declined("the cache has lost tokens that this model sees")
                shortest = max(shortest, first and first + (state.window or 0) - 1)
                for row, keys, values in zip(rows, *tensors, strict=True):
                    _write(row, index, first, keys, values)
            else:
                for row, values in zip(rows, _recurrent_in(layer, state, rows), strict=True):
                    _recurrent(row, index).copy_(values)
    return shortest


def copy_out(
    layers: list[Any],
    owned: list[range],
    rows: list[PagedState],
    dtype: Any,
    rules: dict[int, ops.DeltaRule],
) -> None:
    shape, length = rows[0].shape, rows[0].length
    for layer, own in zip(layers, owned, strict=True):
        for index in own if length else ():
            state = shape.layers[index]
            if isinstance(state, ops.KeysValues):
                keeps_all = not layer.is_sliding or layer.record_past
                first = 0 if keeps_all else max(0, length + 1 - layer.sliding_window)
                both = torch.stack([_read(row, index, first, length) for row in rows], 1).to(dtype)
                layer.lazy_initialization(*both)
                layer.keys, layer.values = both[0].clone(), both[1].clone()
                if layer.is_sliding:
                    layer.cumulative_length = length
                continue
            values = torch.stack([_settled(row, index, rules.get(index)) for row in rows])
            if isinstance(state, ops.DeltaState):
                matrices = values.flatten(3)[..., : state.value_dim]
                layer.lazy_initialization(recurrent_states=matrices.contiguous())
                layer.recurrent_states[0].copy_(matrices)
            else:
                inputs = functional.pad(values.mT, (1, 0)).to(
                    dtype
                )  # it keeps one that is never read
                layer.lazy_initialization(conv_states=inputs)
                layer.conv_states[0].copy_(inputs)
                layer.has_previous_state[0] = True
                layer.cumulative_length_linear = torch.tensor(length, device=inputs.device)


def empty(layers: list[Any]) -> None:
    """Lets go of their tensors."""
    for layer in layers:
        if isinstance(layer, cache_utils.LinearAttentionLayer):
            layer.conv_states[0] = layer.recurrent_states[0] = None
            layer.is_conv_states_initialized[0] = layer.is_recurrent_states_initialized[0] = False
            layer.has_previous_state[0] = False
            layer.cumulative_length_linear = torch.tensor(0)
        elif isinstance(layer, cache_utils.DynamicLayer):
            layer.reset()


def _checked(tensor: Any, rows: list[PagedState], sizes: tuple[int, ...], dtype: Any) -> Tensor:
    expected = (len(rows), *sizes), dtype, rows[0].pool.device
    if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype, tensor.device) != expected:
        raise Declined("the cache's tensors are not those of this model and batch")
    return tensor


def _recurrent_in(layer: Any, state: ops.LayerState, rows: list[PagedState]) -> Tensor:
    if isinstance(state, ops.DeltaState):
        held, sizes = layer.recurrent_states[0], (state.heads, state.key_dim, state.value_dim)
        held = _checked(held, rows, sizes, getattr(held, "dtype", None))
        padded = functional.pad(held, (0, -state.value_dim % ops.STRIP))
        return torch.unflatten(padded, 3, (-1, ops.STRIP))
    assert isinstance(state, ops.ConvolutionState)
    if (held := layer.conv_states[0]) is not None:
        held = functional.pad(held, (state.length, 0))[..., -state.length :]
    return _checked(held, rows, (state.channels, state.length), getattr(held, "dtype", None)).mT


def _recurrent(row: PagedState, layer: int) -> Tensor:
    assert row.recurrent
    return row.shape.recurrent_view(row.recurrent, layer)


def _settled(row: PagedState, layer: int, rule: ops.DeltaRule | None) -> Tensor:
    """A layer's recurrent state, with the tokens that are only in its log."""
    state, log = _recurrent(row, layer), row.logged(layer)
    if log is None:
        return state
    if rule is None:
        return torch.cat([state, log])[len(log) :]
    shape, padded = row.shape.layers[layer], state.flatten(2).contiguous()
    assert isinstance(shape, ops.DeltaState)
    for token in log:
        delta_update(rule, shape, padded[..., : shape.value_dim], token)
    return padded.view(state.shape)


def _write(row: PagedState, layer: int, first: int, keys: Tensor, values: Tensor) -> None:
    for side, vectors in enumerate((keys, values)):
        codes, scales = row.shape.encode(vectors)
        for held, span in _spans(row, layer, first, first + vectors.shape[1]):
            held[side].copy_(codes[:, span])
            held[2][side].copy_(scales[:, span])


def _read(row: PagedState, layer: int, first: int, end: int) -> Tensor:
    """float32 [keys then values, heads, positions, head_dim]"""
    spans = _spans(row, layer, first, end)
    return torch.cat([torch.stack(held[:2]) * held[2][..., None] for held, _ in spans], 2)


def _spans(
    row: PagedState, layer: int, first: int, end: int
) -> Iterator[tuple[list[Tensor], slice]]:
    """Each page's keys, values and scales between two positions, and their place after `first`."""
    pages = row.pages[row.shape.places[layer].kind]
    for base in range(first - first % PAGE, max(end, first + 1), PAGE):
        low, high, page = max(first, base), min(end, base + PAGE), pages[min(base, end - 1) // PAGE]
        assert page
        keys, values, scales = row.shape.views(page, layer)
        part = slice(low - base, high - base)
        yield [keys[:, part], values[:, part], scales[..., part]], slice(low - first, high - first)
