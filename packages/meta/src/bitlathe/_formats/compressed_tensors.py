"""The weights of compressed-tensors, as llm-compressor and auto-round write them.

weight_packed      [N, words]   signed codes plus 2 ** (bits - 1), with K in weight_shape
weight             [N, K]       or else the signed codes themselves, as int8
weight_scale       [N, groups]  or one for each row, block or tensor
weight_zero_point  optional     signed; as int8, or packed like the codes but along N
weight_g_idx       optional     the group of each input

FP8 is `weight` and `weight_scale`. FP4 is `weight_packed` in bytes, and NVFP4's scales are divided
by `weight_global_scale`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex  # type: ignore[import-untyped, unused-ignore]
import torch
from torch import Tensor

from bitlathe._conversion.entry import Entry
from bitlathe._conversion.settings import Settings
from bitlathe._formats.affine import Values, affine, as_stream, unpack
from bitlathe._formats.small_floats import FP8, fp4, fp8
from bitlathe._formats.tensors import FLOATS, INTEGERS, Stored, Tensors
from bitlathe_core.errors import CheckpointError
from bitlathe_core.format import pack_codes

_FORMATS = (
    *("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision", "float-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = ("group", "tensor_group", "channel", "tensor", "block")
_WHOLE = 2**31


class _Scheme(NamedTuple):
    bits: int
    rows: int
    columns: int
    """A block of rows by columns shares a scale."""
    symmetric: bool
    is_float: bool


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    settings.word("format", among=_FORMATS)
    settings.section("sparsity_config").word("format", among=["dense"], default="dense")
    _check_transforms(settings.section("transform_config"))
    targets: dict[str, _Scheme] = {}  # a later group takes a target over
    schemes = set()
    for group in settings.section("config_groups").sections().values():
        if group.get("weights"):
            scheme, names = _scheme(group.section("weights")), group.get("targets")
            if not isinstance(names, list):
                group.refuse("targets", names, "a list")
            targets |= dict.fromkeys(map(str, names), scheme)
            schemes.add(scheme)
    tensors.drop_activation_scales()
    integers = {scheme for scheme in schemes if not scheme.is_float}
    for layer in tensors.layers(".weight_scale"):
        codes = tensors.left.get(f"{layer}.weight_packed") or tensors.left.get(f"{layer}.weight")
        if codes is not None and codes.dtype in ("U8", *FP8) and schemes - integers:
            yield f"{layer}.weight", _small_floats(tensors, layer, codes, schemes - integers)
        else:
            yield f"{layer}.weight", _weight(settings, tensors, layer, integers, targets)


def _small_floats(tensors: Tensors, layer: str, codes: Stored, schemes: set[_Scheme]) -> Entry:
    codes, name = tensors.take(codes.name, ["U8", *FP8], None, None), f"{layer}.weight"
    if codes.dtype == "U8" and f"{name}_global_scale" in tensors.left:
        divisor = tensors.scalar(f"{name}_global_scale")
        return fp4(codes, tensors.take(f"{name}_scale", ["F8_E4M3"]), 16, lambda: 1 / divisor())
    if codes.dtype == "U8":
        return fp4(codes, tensors.take(f"{name}_scale", ["U8"]), 32)
    (n, k), scales = codes.shape, tensors.left.pop(f"{name}_scale")
    blocks = sorted((scheme.rows, scheme.columns) for scheme in schemes)
    fitting = (each for each in blocks if scales.shape == (-(-n // each[0]), -(-k // each[1])))
    return fp8(codes, scales, next(fitting, None))


def _check_transforms(transforms: Settings) -> None:
    for group in transforms.section("config_groups").sections().values():
        uses = group.get("apply")
        for use in uses if isinstance(uses, list) else [uses]:
            location = use.get("location") if isinstance(use, dict) else use
            if location not in ("weight_input", "weight_output"):
                group.refuse("a transform at", location, "those that are fused into the weights")


def _scheme(weights: Settings) -> _Scheme:
    is_float = weights.word("type", among=["int", "float"], default="int") == "float"
    bits = weights.bits("num_bits", among=range(1, 9), default=8)
    size = weights.integer("group_size", default=0, least=-1)
    implied = {-1: "channel", 0: "tensor"}.get(size, "group")
    strategy = weights.word("strategy", among=_STRATEGIES, default=implied)
    block = [_WHOLE if strategy == "tensor" else 1, _WHOLE]
    if strategy.endswith("group"):
        block = [1, weights.integer("group_size")]
    elif strategy == "block":
        block = weights.integers("block_structure", 2)
    return _Scheme(bits, block[0], block[1], bool(weights.get("symmetric", default=True)), is_float)


def _words(count: int, bits: int) -> tuple[int, int]:
    """The words that hold some codes: as one bit stream, and with whole codes in each word."""
    return -(-count * bits // 32), -(-count // (32 // bits))


def _weight(
    settings: Settings,
    tensors: Tensors,
    layer: str,
    schemes: set[_Scheme],
    targets: dict[str, _Scheme],
) -> Entry:
    def optional(part: str, *shape: int) -> Stored | None:
        name = f"{layer}.weight_{part}"
        return tensors.take(name, INTEGERS, *shape) if name in tensors.left else None

    scales, zeros = tensors.take(f"{layer}.weight_scale", FLOATS), optional("zero_point")
    if is_packed := f"{layer}.weight_packed" in tensors.left:
        n, k = tensors.take(f"{layer}.weight_shape", INTEGERS, 2).read().tolist()
        codes = tensors.take(f"{layer}.weight_packed", ["I32"], n, None)
    else:
        codes = tensors.take(f"{layer}.weight", ["I8"], None, None)
        n, k = codes.shape
        optional("shape", 2)

    def grid(scheme: _Scheme) -> tuple[int, int]:
        return -(-n // scheme.rows), -(-k // scheme.columns)

    def fits(scheme: _Scheme) -> bool:
        if is_packed and codes.shape[1] not in _words(k, scheme.bits):
            return False
        is_single = grid(scheme) == (1, 1) and math.prod(scales.shape) == 1
        return (scales.shape == grid(scheme) or is_single) and (scheme.symmetric or bool(zeros))

    fitting = sorted(filter(fits, schemes))
    if not fitting:
        raise codes.contradiction(
            f"a [{n}, {k}] weight of one of the config's groups, given its scales of shape "
            f"{list(scales.shape)} and {'its' if zeros else 'no'} zero points"
        )
    scheme = fitting[0] if len(fitting) == 1 else _targeted(settings, layer, fitting, targets)
    bits, (rows, groups) = scheme.bits, grid(scheme)
    dense, padded = _words(k, bits)
    if is_packed and dense == padded > 1 and 32 % bits:
        raise CheckpointError(
            f"{codes.file}: {codes.name} has {dense} words for {k} inputs of {bits} bits, as both "
            "the padded and the dense packing would, so the two cannot be told apart"
        )
    is_padded = is_packed and codes.shape[1] != dense
    if zeros is not None:
        count = _words(rows, bits)[is_padded] if zeros.dtype == "I32" else rows
        if zeros.shape != (count, groups) and math.prod((*zeros.shape, count, groups)) != 1:
            raise zeros.contradiction(f"of shape [{count}, {groups}]")

    def unsigned(stored: Stored, values: Tensor, count: int) -> Tensor:
        if stored.dtype == "I32":
            return _unpack_words(values, bits, count, is_padded)
        shifted: Tensor = values.short() + 2 ** (bits - 1)
        if (shifted >> bits).any():
            raise ValueError(f"{stored.name} has values that do not fit the config's {bits} bits")
        return shifted.to(torch.uint8)

    def values() -> Values:
        if is_packed and not is_padded:
            stream = as_stream(codes.read())
        else:
            stream = pack_codes(unsigned(codes, codes.read(), k), bits)
        row = torch.arange(n) // scheme.rows
        points = torch.tensor(2 ** (bits - 1))
        if zeros is not None:
            points = unsigned(zeros, zeros.read().view(-1, groups).T, rows).T[row]
        return Values(stream, scales.read().view(rows, groups)[row], points)

    order = optional("g_idx", k)
    column_groups = None if order is None else order.read()
    if column_groups is not None and (column_groups == -1).all():  # it was never filled in
        column_groups = None
    return affine(codes.file, layer, (n, k), bits, scheme.columns, values, column_groups)


def _unpack_words(words: Tensor, bits: int, count: int, is_padded: bool) -> Tensor:
    if not is_padded:
        return unpack(as_stream(words), bits, count)
    each = unpack(as_stream(words).view(-1, 4), bits, 32 // bits)
    return each.reshape(len(words), -1)[:, :count]


def _targeted(
    settings: Settings, layer: str, fitting: Sequence[_Scheme], targets: dict[str, _Scheme]
) -> _Scheme:
    """Decides between schemes that fit: by the layer's name, then a pattern, then its class."""
    patterns = sorted(target for target in targets if target.startswith("re:"))
    kind = "Embedding" if "embed" in layer.rpartition(".")[2] else "Linear"
    for target in (layer, *patterns, kind):
        if targets.get(target) not in fitting:
            continue
        try:
            if target in (layer, kind) or regex.match(target[3:], layer, timeout=1):
                return targets[target]
        except (regex.error, TimeoutError):
            settings.refuse("the target", target, "valid patterns that match quickly")
    raise CheckpointError(f"{settings.file}: several groups fit {layer}, and none targets it")
