"""A one-token step as a captured graph. Without one, a GPU spends its time waiting for Python.

A graph needs fixed addresses, so it gets a static cache. The sequence's own cache then holds views
of that, and can still be cropped, copied or given a prompt in the ordinary way.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bitlathe._backends.registry import describe_error
from bitlathe._base.capture import can_capture, capture
from bitlathe_core.errors import FallbackWarning

LEAST_CAPACITY = 256
"""Attention reads the whole static cache, so that starts small, and doubles."""

_graphs: WeakKeyDictionary[Any, _Graph | None] = WeakKeyDictionary()
"""By the sequence's cache. None if there was no memory for one."""
declined: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""Why a model gets no graph."""


def step(model: Any, cache: Any, tokens: Sequence[int]) -> Tensor | None:
    """Appends the tokens and returns the logits, or returns None and leaves it to the caller.

    The model must not change while the cache lives.
    """
    if len(tokens) != 1 or not can_capture(model.device) or model in declined:
        return None
    if not (length := cache.get_seq_length()):
        return None
    if cache not in _graphs or _is_full(_graphs[cache], length):
        _graphs[cache] = None
        try:
            _graphs[cache] = _checked_graph(model, cache, tokens[0])
        except Exception as error:
            reason = str(error) if isinstance(error, _Unfit) else describe_error(error)
            if not isinstance(error, torch.OutOfMemoryError):  # a later sequence may have room
                declined[model] = reason
            message = f"bitlathe generates without a graph, which is slower: {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
    graph = _graphs[cache]
    return None if graph is None else graph.step(cache, tokens[0])


def _is_full(graph: _Graph | None, length: int) -> bool:
    return graph is not None and length >= graph.capacity


class _Unfit(Exception):
    """The model cannot run as a graph."""


def _checked_graph(model: Any, cache: Any, token: int) -> _Graph:
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    if len(devices := {str(tensor.device) for tensor in model.parameters()}) > 1:
        raise _Unfit(f"the model lies on {' and '.join(sorted(devices))}")
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise _Unfit(f"its cache has a {type(layer).__name__}")

    eager = _forward(
        model, shallow_copy(cache), torch.tensor([[token]], device=model.device)
    ).float()
    graph = _Graph(model, cache)
    error = float((graph.step(shallow_copy(cache), token) - eager).norm() / eager.norm())
    # Attention with a mask takes another kernel, whose rounding adds up over the layers.
    if not error <= (0.1 if model.dtype.itemsize == 2 else 0.02):
        raise _Unfit(f"the graph's logits differ from the eager step's by {error:.0%}")
    return graph


class _Graph:
    def __init__(self, model: Any, cache: Any) -> None:
        from transformers.cache_utils import Cache, StaticLayer

        self.capacity: int = max(LEAST_CAPACITY, 1 << (cache.get_seq_length() + 16).bit_length())
        # Sliding layers get the full length too: transformers' rolling ones count on the host.
        self._layers: list[Any] = [StaticLayer(self.capacity) for _ in cache.layers]
        for static, layer in zip(self._layers, cache.layers, strict=True):
            static.lazy_initialization(layer.keys, layer.values)
        self._token = torch.zeros((1, 1), dtype=torch.int64, device=model.device)
        self._lent: list[Tensor | None] = [None] * len(self._layers)
        # It is captured at another token and position than it is checked at, so that a value
        # which the model works out on the host, and which the graph therefore freezes, shows.
        static_cache = Cache(layers=self._layers)
        self._replay, self._logits = capture(
            model.device, lambda: _forward(model, static_cache, self._token)
        )

    def step(self, cache: Any, token: int) -> Tensor:
        length = cache.get_seq_length()
        for static, layer, lent in zip(self._layers, cache.layers, self._lent, strict=True):
            if layer.keys is not lent:  # the cache has changed since the last step
                held = slice(length - layer.keys.shape[-2], length)
                static.keys[:, :, held] = layer.keys.clone()  # it may be a view of these
                static.values[:, :, held] = layer.values.clone()
                static.cumulative_length.fill_(length)
        self._token.fill_(token)
        self._replay()

        for index, (static, layer) in enumerate(zip(self._layers, cache.layers, strict=True)):
            held = slice(0, length + 1)
            if layer.is_sliding:
                layer.cumulative_length = length + 1
                held = slice(max(0, length + 2 - layer.sliding_window), length + 1)
            layer.keys, layer.values = static.keys[:, :, held], static.values[:, :, held]
            self._lent[index] = layer.keys
        return self._logits.clone()


def shallow_copy(cache: Any) -> Any:
    """A cache that shares these tensors, which a step replaces and does not write to."""
    layers = [copy.copy(layer) for layer in cache.layers]
    fork = copy.copy(cache)
    fork.layers = layers
    return fork


def logits_of(model: Any, ids: Tensor, cache: Any, keep: int = 1) -> Tensor:
    """Of the last `keep` positions."""
    logits: Tensor = model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=keep).logits
    return logits


def _forward(model: Any, cache: Any, token: Tensor) -> Tensor:
    return logits_of(model, token, cache)[0, -1]
