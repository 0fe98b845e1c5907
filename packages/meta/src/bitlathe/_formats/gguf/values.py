"""Reading a tensor's values, a few rows at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bitlathe._conversion.entry import Entry, Expansion, Packed
from bitlathe._formats.gguf.blocks import EVEN, Levels
from bitlathe._formats.gguf.header import Stored
from bitlathe._formats.gguf.tables import LATTICES, TABLES
from bitlathe._formats.small_floats import rounded
from bitlathe_core.errors import CheckpointError
from bitlathe_core.format import StoredWeight, dequantize, join_levels, pack_codes

TYPES = EVEN | TABLES | LATTICES
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
# MXFP4's scales are powers of two of any size, and IQ1_S's offsets are eighths of a float16.
_SCALE_DTYPES = {"MXFP4": torch.bfloat16, "IQ1_S": torch.float32}
# Values decoded at a time. It bounds the scratch memory, and keeps the work in the caches.
_CHUNK = 2**21


def entry_of(stored: Stored) -> Entry:
    name, shape = stored.type.name, stored.shape
    if name in FLOATS:
        read = functools.partial(stored.data.tensor, stored.start, shape, FLOATS[name])
        return Entry(stored.file, shape, read)
    if name == "F8_E4M3" and len(shape) in (2, 3):
        fp8 = functools.partial(stored.data.tensor, stored.start, shape, torch.float8_e4m3fn)
        size = Expansion(f"type {name}", stored.nbytes)
        return rounded(stored.file, stored.name, shape, lambda: fp8().float(), size)
    if name in TYPES and len(shape) in (2, 3):
        cost = Expansion(f"type {name}", stored.nbytes) if name in LATTICES else None
        packed = functools.partial(_packed, stored, _SCALE_DTYPES.get(name, torch.float16))
        return Entry(stored.file, shape, packed, TYPES[name][0], expansion=cost)
    if name not in TYPES:
        raise CheckpointError(
            f"{stored.file}: {stored.name} has the type {name}, which cannot be read; choose a "
            f"file of {', '.join(TYPES)}"
        )
    expansion = Expansion(f"type {name}, and no matrix", stored.nbytes)
    return Entry(stored.file, shape, functools.partial(_dequantized, stored), expansion=expansion)


def _chunks(stored: Stored) -> Iterator[tuple[slice, Tensor]]:
    """Some rows, and their bytes."""
    rows = math.prod(stored.shape[:-1])
    step, width = max(1, _CHUNK // stored.shape[-1]), stored.nbytes // rows
    for start in range(0, rows, step):
        shape = min(step, rows - start), width
        data = stored.data.tensor(stored.start + start * width, shape, torch.uint8)
        yield slice(start, start + step), data


def _stream(codes: Tensor, bits: int) -> Tensor:
    """As `pack_codes`, in half the time: it closes the gaps between the eight codes in a word."""
    if bits in (1, 2, 4, 8):
        return codes if bits == 8 else pack_codes(codes, bits)
    words: np.ndarray = codes.contiguous().numpy().view(np.uint64)
    for lane in (8, 16, 32):
        upper = words & np.uint64(sum(2**lane - 1 << at for at in range(lane, 64, 2 * lane)))
        words = words ^ upper | upper >> np.uint64(lane - bits * lane // 8)
    starts = np.ndarray(words.shape, f"V{bits}", words, strides=words.strides)
    return torch.from_numpy(starts.copy().view(np.uint8))


def _dequantized(stored: Stored) -> Tensor:
    rows = StoredWeight(*(it[None].flatten(0, -2) for it in _packed(stored, torch.float32).stored))
    info = TYPES[stored.type.name][0].info((len(rows.codes), stored.shape[-1]), rows.scales)
    return dequantize(rows, info).view(stored.shape)


def _packed(stored: Stored, dtype: torch.dtype) -> Packed:
    """`dtype` is that of the scales, unless float16 is too small for them or for their offsets."""
    kind, decode = TYPES[stored.type.name]
    *leading, k = stored.shape
    info = kind.info((math.prod(leading), k))._replace(scale_dtype=dtype)
    out = StoredWeight(*(torch.empty(info.n, size, dtype=it) for it, size in info.stored_rows))
    for rows, data in _chunks(stored):
        codes, *factors = decode(data.view(-1, stored.type.block_bytes))
        out.codes[rows] = _stream(codes.view(-1, k), kind.bits)
        for target, values in zip(out[1:], factors, strict=True):
            if isinstance(values, Levels):
                multiples, shared = (it.reshape(len(data), -1) for it in values)
                target[rows] = join_levels(multiples.char(), shared.to(dtype))
            elif values is not None:
                largest = values.abs().max() * (kind.encoding.zero or 1)
                if dtype == torch.float16 and largest > torch.finfo(dtype).max:
                    return _packed(stored, torch.float32)
                target[rows] = values.view(len(data), -1)
    return Packed(StoredWeight(*(part.view(*leading, part.shape[1]) for part in out)))
