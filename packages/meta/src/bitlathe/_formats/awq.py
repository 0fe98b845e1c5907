"""AWQ in its GEMM packing, as AutoAWQ and auto-round write it.

qweight  [K, N / 8]       a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7, from its low end
qzeros   [groups, N / 8]  likewise
scales   [groups, N]
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from bitlathe._conversion.entry import Entry
from bitlathe._conversion.settings import Settings
from bitlathe._formats.affine import Values, affine, as_stream
from bitlathe._formats.gptq import group_size_of, named_kinds
from bitlathe._formats.tensors import FLOATS, Tensors

_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    settings.word("version", "checkpoint_format", "format", among=["gemm"], default="gemm")
    if str(backend := settings.get("backend")).lower() == "llm-awq":
        settings.refuse("backend", backend, "AutoAWQ's packing")
    settings.bits("bits", "w_bit", among=[4])
    _, sizes = named_kinds(settings)
    for layer in tensors.layers(".qweight"):
        yield f"{layer}.weight", _weight(tensors, layer, sizes)


def _weight(tensors: Tensors, layer: str, sizes: set[int]) -> Entry:
    codes = tensors.take(f"{layer}.qweight", ["I32"], None, None)
    k, words = codes.shape
    scales = tensors.take(f"{layer}.scales", FLOATS, None, 8 * words)
    zeros = tensors.take(f"{layer}.qzeros", ["I32"], scales.shape[0], words)

    def values() -> Values:
        rows = torch.nn.functional.pad(_by_output(codes.read()), (0, k % 2))
        pairs = rows.view(torch.int16)  # of codes, a byte each
        stream = (pairs | pairs >> 4).to(torch.uint8)
        return Values(stream, scales.read().T, _by_output(zeros.read()))

    return affine(codes.file, layer, (8 * words, k), 4, group_size_of(scales, k, sizes), values)


def _by_output(words: Tensor) -> Tensor:
    """[R, N / 8] words as uint8 [N, R]."""
    lanes = as_stream(words.T).unflatten(1, (-1, 4)).mT.contiguous()  # [N / 8, byte, R]
    outputs = [lanes[:, at // 2] >> 4 * (at % 2) & 15 for at in _NIBBLE_OF_OUTPUT]
    return torch.stack(outputs, 1).flatten(0, 1)
