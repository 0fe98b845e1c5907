"""Writes a decoder's program and steps as the 64-bit words that csrc/decoder/program.cpp reads."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe_core import decoder as ops
from bitlathe_core.format import WeightInfo
from bitlathe_core.tensors import dtype_name
from bitlathe_cpu._bindings import native_dtype
from bitlathe_cpu._layout import PANELS, native_encoding, native_layout

Locate = Callable[[Tensor, int], int]
"""Gives the address of a tensor that has that many bytes."""


class Cache(NamedTuple):
    layers: tuple[ops.LayerState, ...]
    places: tuple[object, ...]
    dtype: torch.dtype
    log_bytes: int


class Program(NamedTuple):
    exact: bool
    dtype: torch.dtype
    columns: int
    input: ops.Columns | None
    output: ops.Columns
    operations: tuple[ops.Operation, ...]
    for_all_rows: int
    cache: Cache
    head: ops.Head | None


class Writer:
    """One program's words. It keeps the memory that they point to alive."""

    def __init__(self, call: ops.DecodeCall, locate: Locate) -> None:
        self._locate = locate
        self._held: list[Tensor] = []
        self._words = array("q")
        it, cache = call.program, call.program.cache
        layers = Cache(cache.layers, tuple(cache.places), cache.dtype, cache.log_bytes)
        matrix = it.columns, it.input, it.output
        self._write(
            Program(
                call.exact, call.dtype, *matrix, it.operations, it.for_all_rows, layers, it.head
            )
        )
        self.program = self._words.tobytes()
        del self._words

    def step(
        self,
        x: Tensor | None,
        step: ops.Step,
        result: ops.Result,
        address: Callable[[ops.Page], int] = attrgetter("address"),
    ) -> bytes:
        locate = self._locate
        words = [0 if it is None else locate(it, it.nbytes) for it in (x, *result)]
        words += 0 if result.logits is None else result.logits.shape[1], len(step.sequences)
        for tokens, outputs, logits, past, pages, recurrence, rotations, mask in step.sequences:
            words += tokens, outputs, logits, past, 0 if mask is None else locate(mask, mask.nbytes)
            words.append(len(pages))
            for held in pages:
                words.append(len(held))
                words += [0 if page is None else address(page) for page in held]
            words.append(len(rotations))
            for values, scaling in rotations:
                words += locate(values, values.nbytes), native_dtype(values.dtype).value
                words += values.numel(), _number(scaling)
            for field in recurrence or (0,) * 6:
                words.append(address(field) if isinstance(field, ops.Page) else field or 0)
        for numbers in (step.positions, step.token_ids or ()):
            words += len(numbers), *numbers
        return array("q", words).tobytes()

    def _write(self, value: object) -> None:
        """Any field, by its type. A named tuple is read into the struct of the same name."""
        words = self._words
        words.append(value is not None)
        if isinstance(value, int | float):
            words.append(_number(value))
        elif isinstance(value, str | torch.dtype):
            words.extend(_name(value if isinstance(value, str) else dtype_name(value)))
        elif isinstance(value, tuple):
            if hasattr(value, "_fields"):
                words.extend(_name(type(value).__name__))
            words.append(len(value))
            for item in value:
                self._write(item)
        elif isinstance(value, Tensor):
            k = value.shape[-1]
            words.extend((self._hold(value), value.numel() // k, k))
            words.extend((native_dtype(value.dtype).value, 0, 0))
        elif isinstance(value, ops.Quantized):
            self._write_quantized(value)
        elif value is not None:
            raise TypeError(f"decode: a program cannot hold a {type(value).__name__}")

    def _write_quantized(self, weight: ops.Quantized) -> None:
        info, parts = weight.info, weight.parts
        if weight.layout.name != PANELS.name:
            parts = PANELS.pack(weight.layout.unpack(parts, info), info)
        address = self._hold(parts[0], native_layout(info).bytes)
        perm = 0 if weight.perm is None else self._hold(weight.perm)
        self._words.extend((address, info.n, info.k, native_dtype(info.scale_dtype).value, perm))
        self._words.extend(_encoding(info))

    def _hold(self, tensor: Tensor, nbytes: int | None = None) -> int:
        self._held.append(tensor.detach())  # which `tensor.data = other` leaves alone
        return self._locate(self._held[-1], tensor.nbytes if nbytes is None else nbytes)


def _number(value: float) -> int:
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)


def _name(text: str) -> list[int]:
    return [len(text), *text.encode()]


@lru_cache(64)
def _encoding(info: WeightInfo) -> list[int]:
    table, zero, block_groups = native_encoding(info)
    return [info.bits, info.group_length, zero, block_groups, len(table), *map(_number, table)]
