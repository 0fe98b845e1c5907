"""What each format can hold: the settings that it takes, and the scheme that it gives a weight."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from bitlathe._families.registry import family_of_type
from bitlathe._quantizer import gguf_types
from bitlathe._weight.grids import FREE, TWO_LEVEL, Free, PositiveSymmetric, ZeroPoint
from bitlathe._weight.rounding import Scheme
from bitlathe.nn._slots import Slot, is_transposed

_ROUTER = re.compile(r"(^|\.)(gate|router|router\.proj|shared_expert_gate)$")
_FUSED = re.compile(r"\b([qkv]_proj)$|\b(gate_proj|up_proj|w1|w3)$")
_GROUP_SIZES = (128, 64, 32)


class Request(NamedTuple):
    """A weight that is to be quantized."""

    slots: Sequence[Slot]
    inputs: int
    bits: int | None
    """What `per_layer` or `head_bits` gave it."""
    is_head: bool
    config: Any
    """The model's, if it has one."""
    is_beside: bool = False
    """Whether it lies outside the language model, as a vision tower does."""


class Format:
    """Our own, and the base of the others."""

    widths: Sequence[int] = range(1, 9)

    def __init__(self, bits: int, group_size: int | None, scale_bits: int = 16) -> None:
        self.bits, self.group_size = bits, group_size
        self.grid = TWO_LEVEL if scale_bits == 8 else FREE

    def scheme(self, request: Request) -> Scheme | str:
        """How to round a weight, or why it stays in float."""
        return Scheme(self._width(request), self.group_size, self.grid)

    def check(self, schemes: Mapping[str, Scheme | None]) -> None:
        """Raises if the layers, by name, cannot have these schemes together. None is float."""

    def _width(self, request: Request) -> int:
        return request.bits or (max(self.bits, 6) if request.is_head else self.bits)


class _Mlx(Format):
    widths = (1, 2, 3, 4, 5, 6, 8)

    def __init__(self, bits: int, group_size: int | None) -> None:
        super().__init__(bits, group_size)
        _check_among("mlx", "group_size", group_size, _GROUP_SIZES[::-1])

    def scheme(self, request: Request) -> Scheme | str:
        size = _dividing(self.group_size, request.inputs)
        if size is None:
            return _uneven("MLX", request)
        return _router(request) or Scheme(self._width(request), size, Free())


class _CompressedTensors(Format):
    """What vLLM's Marlin kernels take."""

    widths = (4, 8)

    def __init__(self, bits: int, group_size: int | None) -> None:
        super().__init__(bits, group_size)
        _check_among("compressed-tensors", "group_size", group_size, (*_GROUP_SIZES[::-1], None))

    def scheme(self, request: Request) -> Scheme | str:
        slot, bits = request.slots[0], request.bits or self.bits
        if any(isinstance(slot.module, nn.Embedding) for slot in request.slots):
            return "compressed-tensors keeps embeddings in float"
        if request.is_beside:
            return "vLLM and SGLang build towers, projectors and drafters in float"
        if request.is_head and request.bits is None:
            return "compressed-tensors keeps the head in float, unless head_bits is given"
        family = family_of_type(getattr(request.config, "model_type", None))
        is_fused = family and family.publishes_experts_fused
        if is_transposed(slot) or (is_fused and slot.tensor.ndim == 3):
            return "compressed-tensors holds only linear layers, and experts that are saved as such"
        size = _dividing(self.group_size, request.inputs)
        if self.group_size and not size:
            return _uneven("compressed-tensors", request)
        is_expert = slot.tensor.ndim == 3 or re.search(r"\.(experts|shared_experts?)\.", slot.key)
        grid = PositiveSymmetric() if bits == 8 or is_expert else ZeroPoint()
        return _router(request) or Scheme(bits, size, grid)

    def check(self, schemes: Mapping[str, Scheme | None]) -> None:
        first: dict[tuple[str, int | None], str] = {}
        for name, scheme in schemes.items():
            if part := _FUSED.search(name):
                other = first.setdefault((name[: part.start()], part.lastindex), name)
                if schemes[other] != scheme:
                    raise ValueError(
                        f"quantize: vLLM runs {other} and {name} as one layer, so with "
                        "format='compressed-tensors' they must be quantized alike; give them one "
                        "width in per_layer, or skip both"
                    )


class _Gguf(Format):
    widths = tuple(gguf_types.USUAL)

    def __init__(self, bits: int, group_size: int | None, name: str) -> None:
        self.name, main = name, gguf_types.TYPES[gguf_types.main_type(name)]
        super().__init__(main.bits, main.group_size)
        for setting, given, default in (("bits", bits, 4), ("group_size", group_size, 64)):
            if given not in (default, own := getattr(main, setting)):
                raise ValueError(
                    f"quantize: GGUF's {name} has {setting}={own}, got {given}; leave {setting} "
                    "out, or choose another gguf_type"
                )

    def scheme(self, request: Request) -> Scheme | str:
        layer = gguf_types.Layer.of(request.slots[0].key, request.config)
        if request.bits is not None:
            name = gguf_types.type_of_width(self.name, request.bits)
        elif not request.is_head:
            name = gguf_types.layer_type(self.name, layer)
        elif all(isinstance(slot.module, nn.Embedding) for slot in request.slots):
            name = gguf_types.main_type(self.name)
        else:
            name = gguf_types.head_type(self.name)
        scheme = gguf_types.fitting(name, request.inputs, layer)
        return _router(request) or scheme or _uneven("GGUF", request)


def check_names(format: object, gguf_type: object, bits: int) -> tuple[str | None, str | None]:
    """The format and the GGUF type, each of which may follow from the other."""
    for setting, value in (("format", format), ("gguf_type", gguf_type)):
        if not isinstance(value, str | None):
            raise TypeError(f"quantize: {setting} must be a string or None, got {value!r}")
    if format not in (None, "gguf", "mlx", "compressed-tensors"):
        raise ValueError(
            "quantize: format must be 'gguf', 'mlx', 'compressed-tensors', or None for "
            f"bitlathe's own, got {format!r}"
        )
    if gguf_type is None and format == "gguf":
        _check_among("gguf", "bits", bits, _Gguf.widths)
        return "gguf", gguf_types.USUAL[bits]
    if gguf_type is None:
        return None if format is None else str(format), None
    if format not in (None, "gguf"):
        raise ValueError(f"quantize: gguf_type is for format='gguf', got {format!r}; leave one out")
    if str(gguf_type).upper() not in (names := (*gguf_types.TYPES, *gguf_types.MIXES)):
        raise ValueError(f"quantize: gguf_type must be {_listed(names)}, got {gguf_type!r}")
    return "gguf", str(gguf_type).upper()


def choose_format(
    name: str | None,
    gguf_type: str | None,
    usual: tuple[int, int | None],
    scale_bits: int,
    other_widths: Mapping[str, int],
) -> Format:
    """`usual` is the bits and the group size, and `other_widths` has more bits by their setting."""
    if name is None:
        return Format(*usual, scale_bits)
    if scale_bits != 16:
        raise ValueError(
            f"quantize: scale_bits={scale_bits} is for bitlathe's own format, and format={name!r} "
            "has its own scales; leave one out"
        )
    if gguf_type is None:
        chosen: Format = _Mlx(*usual) if name == "mlx" else _CompressedTensors(*usual)
    else:
        chosen = _Gguf(*usual, gguf_type)
    for setting, bits in {"bits": chosen.bits, **other_widths}.items():
        _check_among(name, setting, bits, chosen.widths)
    return chosen


def width_for_average(average: float, format: object, gguf_type: object) -> int:
    """The width that stands for `average_bits` until each layer has its own."""
    if format in ("gguf", "compressed-tensors") or gguf_type is not None:
        fix = "per_layer" if format == "compressed-tensors" else "a mix such as gguf_type='Q4_K_M'"
        raise ValueError(
            f"quantize: average_bits is for bitlathe's own format and 'mlx', got format="
            f"{format or 'gguf'!r}; choose the widths with {fix}"
        )
    return 6 if format == "mlx" and round(average) == 7 else round(average)


def _check_among(format: str, setting: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(
            f"quantize: with format={format!r}, {setting} must be {_listed(allowed)}, got {value}"
        )


def _listed(values: Iterable[object]) -> str:
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}"


def _dividing(wanted: int | None, inputs: int) -> int | None:
    """The largest legal group size, up to the wanted one, that divides a row."""
    return next((it for it in _GROUP_SIZES if it <= (wanted or 0) and inputs % it == 0), None)


def _uneven(format: str, request: Request) -> str:
    return f"{format} needs rows that 32 divides, and it has {request.inputs} inputs"


def _router(request: Request) -> str | None:
    return "it is a router" if _ROUTER.search(request.slots[0].name) else None
