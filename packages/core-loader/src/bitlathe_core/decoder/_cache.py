"""What each layer remembers of a sequence, and where that lies in memory.

Keys and values lie in pages of PAGE positions. Layers with the same window share pages, so a
sequence has one list of pages for each window. All its other layers share one recurrent page.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

PAGE = 64
"""The positions in one page of keys and values."""
STRIP = 32
"""The columns of a delta rule's matrix that lie together."""

_DTYPES = (torch.float16, torch.float32, torch.int8)


class Page:
    """Uninitialised bytes for a cache. They never move, so a backend may keep their address."""

    __slots__ = ("address", "form", "tensor")

    def __init__(self, nbytes: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # it may be written after that mode has ended
            self.tensor = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.address = self.tensor.data_ptr()
        self.form = nbytes, self.tensor.device


class KeysValues(NamedTuple):
    """For each head, a page has keys as [width, PAGE], values as [PAGE, width], and then a float32
    scale for each key and each value. The scales let float16 and int8 hold vectors of any size.
    """

    heads: int
    head_dim: int
    window: int | None = None
    """How many positions a query sees, its own among them."""

    @property
    def width(self) -> int:
        return _padded(self.head_dim, 16)

    def head_bytes(self, dtype: torch.dtype) -> int:
        return 2 * PAGE * (self.width * dtype.itemsize + 4)


class ConvolutionState(NamedTuple):
    """A convolution's last inputs, as float32 [length, channels], the oldest first."""

    channels: int
    length: int

    @property
    def floats(self) -> int:
        return self.length * self.channels

    @property
    def logged_floats(self) -> int:
        return self.channels


class DeltaState(NamedTuple):
    """A matrix for each head, as float32 [heads, strips, key_dim, STRIP], padded with zeros."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int

    @property
    def floats(self) -> int:
        return self.heads * self.key_dim * _padded(self.value_dim, STRIP)

    @property
    def logged_floats(self) -> int:
        """A token's keys, values, decays and strengths, as the operation was given them."""
        return self.key_heads * self.key_dim + self.heads * (self.value_dim + 2)


LayerState = KeysValues | ConvolutionState | DeltaState


class Place(NamedTuple):
    """Of one layer's state, in bytes."""

    kind: int
    """Which list of pages it is in. Unused for the recurrent page."""
    offset: int
    log_offset: int


@dataclass(frozen=True)
class CacheShape:
    layers: tuple[LayerState, ...] = ()
    dtype: torch.dtype = torch.float16
    """Of keys and values: float16, float32 or int8."""

    def __post_init__(self) -> None:
        sizes = (size for layer in self.layers for size in layer if size is not None)
        if self.dtype not in _DTYPES or min(sizes, default=1) < 1:
            raise ValueError(f"decode: a cache needs sizes above 0 and one of {_DTYPES}")

    @cached_property
    def windows(self) -> list[int | None]:
        """That of each list of pages."""
        return list(dict.fromkeys(it.window for it in self.layers if isinstance(it, KeysValues)))

    @cached_property
    def _layout(self) -> tuple[list[Place], list[int], int, int]:
        places, page_bytes, recurrent_bytes, log_bytes = [], [0] * len(self.windows), 0, 0
        for layer in self.layers:
            if isinstance(layer, KeysValues):
                kind = self.windows.index(layer.window)
                places.append(Place(kind, page_bytes[kind], 0))
                page_bytes[kind] += layer.heads * layer.head_bytes(self.dtype)
            else:
                places.append(Place(0, recurrent_bytes, log_bytes))
                recurrent_bytes += 4 * _padded(layer.floats, 16)
                log_bytes += 4 * layer.logged_floats
        return places, page_bytes, recurrent_bytes, log_bytes

    @cached_property
    def places(self) -> list[Place]:
        return self._layout[0]

    @cached_property
    def page_bytes(self) -> list[int]:
        """Of a page in each list."""
        return self._layout[1]

    @cached_property
    def recurrent_bytes(self) -> int:
        return self._layout[2]

    @cached_property
    def log_bytes(self) -> int:
        """Of one token's inputs to all the recurrent layers."""
        return self._layout[3]

    def views(self, page: Page, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and values as [heads, PAGE, head_dim], and their scales as [2, heads, PAGE]."""
        state, start = self.layers[layer], self.places[layer].offset
        assert isinstance(state, KeysValues)
        size = state.head_bytes(self.dtype)
        heads = page.tensor[start : start + state.heads * size].view(state.heads, size)
        keys, values = heads[:, : -8 * PAGE].view(self.dtype).chunk(2, 1)
        scales = heads[:, -8 * PAGE :].view(torch.float32).unflatten(1, (2, PAGE))
        return (
            keys.unflatten(1, (-1, PAGE)).mT[..., : state.head_dim],
            values.unflatten(1, (PAGE, -1))[..., : state.head_dim],
            scales.transpose(0, 1),
        )

    def encode(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Keys or values as a page holds them, and the scale of each."""
        vectors = vectors.float()
        peaks = vectors.abs().amax(-1)
        if self.dtype == torch.int8:
            scales = peaks / 127
            return (vectors / scales[..., None]).nan_to_num(0).round().to(self.dtype), scales
        # float16 keeps 11 bits of a vector whose largest value lies between these.
        is_unfit = ((peaks < 2**-6) & (peaks > 2**-100)) | ((peaks > 2**15) & peaks.isfinite())
        powers = torch.where(is_unfit & (self.dtype == torch.float16), peaks.frexp().exponent, 0)
        scales = torch.ldexp(torch.ones_like(peaks), powers.clamp(max=127))
        return (vectors / scales[..., None]).to(self.dtype), scales

    def recurrent_view(self, page: Page, layer: int) -> Tensor:
        """A convolution's [length, channels], or a delta rule's [heads, key_dim, strips, STRIP]."""
        state, start = self.layers[layer], self.places[layer].offset
        assert not isinstance(state, KeysValues)
        floats = page.tensor[start : start + 4 * state.floats].view(torch.float32)
        if isinstance(state, ConvolutionState):
            return floats.view(state.length, state.channels)
        return floats.view(state.heads, -1, state.key_dim, STRIP).transpose(1, 2)

    def log_view(self, page: Page, layer: int) -> Tensor:
        """[tokens, logged_floats]"""
        state, start = self.layers[layer], self.places[layer].log_offset // 4
        assert not isinstance(state, KeysValues)
        rows = page.tensor.view(torch.float32).view(-1, self.log_bytes // 4)
        return rows[:, start : start + state.logged_floats]


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
