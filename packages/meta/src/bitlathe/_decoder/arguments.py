"""Reads the masks and positions that transformers passes. Any other kind raises Declined."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bitlathe._base.modes import PLAIN_TYPES
from bitlathe._families.guard import Declined


def is_plain(tensor: Any, ndim: int) -> bool:
    return bool(
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_meta)
        and tensor.ndim == ndim
        and tensor.numel()
    )


def masks_of(
    mask: Any, windows: list[int | None], batch: int, past: int, tokens: int
) -> list[Tensor | None]:
    """For each sequence, which of its tokens are not padding, or None if none is."""
    if isinstance(mask, dict):
        mask = _flags(mask, windows, batch, past, tokens)
    if mask is None:
        return [None] * batch
    if not is_plain(mask, 2) or mask.shape != (batch, past + tokens):
        raise Declined("the mask is not one flag for each token")
    return [None] * batch if mask.all() else list(mask.bool().contiguous())


def _flags(
    masks: dict[str, Any], windows: list[int | None], batch: int, past: int, tokens: int
) -> Tensor | None:
    """A class that takes images passes a finished mask for each type of layer.

    Those are taken if they say nothing but what is padding.
    """
    given = {kind: _seen(it, batch, tokens) for kind, it in masks.items() if it is not None}
    if not given:
        return None
    length, widest = past + tokens, max(given.values(), key=lambda it: it.shape[-1])
    flags = widest.new_ones(batch, length)
    flags[:, length - min(widest.shape[-1], length) :] = widest.any(1)[:, -length:]
    positions = torch.arange(length, device=flags.device)
    distance = positions[past:, None] - positions
    sliding = next(filter(None, windows), None)
    for kind, window in (("full_attention", length), ("sliding_attention", sliding)):
        if kind not in given:
            continue
        seen = given.pop(kind)
        expected = (distance >= 0) & (distance < (window or length)) & flags[:, None]
        first = length - seen.shape[-1]
        if first < 0 or expected[..., :first].any() or not torch.equal(expected[..., first:], seen):
            raise Declined("the mask is not causal")
    if given or (not flags.all() and any(masks.get(kind) is None for kind in masks)):
        raise Declined("the layers have different masks")
    return flags


def _seen(mask: Any, batch: int, tokens: int) -> Tensor:
    """bool [batch, tokens, positions]"""
    if not is_plain(mask, 4) or mask.shape[0] not in (1, batch) or mask.shape[1:3] != (1, tokens):
        raise Declined("the mask is not one flag for each pair of tokens")
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            raise Declined("the mask has biases")
        mask = mask == 0
    seen: Tensor = mask[:, 0].bool().expand(batch, -1, -1)
    return seen


def positions_of(given: Any, batch: int, past: int, tokens: int) -> list[int]:
    if given is None:
        return list(range(past, past + tokens)) * batch
    if is_plain(given, 3) and len(given) in (1, 3, 4):
        # The last three are an image's axes, along which a text moves alike.
        *others, axis = given[-3:].tolist()
        if any(other != axis for other in others):
            raise Declined("the positions are those of an image")
        given = given[-1]
    if not (
        is_plain(given, 2)
        and given.dtype in (torch.int64, torch.int32)
        and given.shape in ((1, tokens), (batch, tokens))
    ):
        raise Declined("the positions are not one integer for each token")
    return [it for row in given.tolist() for it in row] * (batch // len(given))
