"""A model's tensors on their way into a file: rearranged first, and read only when written."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from bitlathe._checkpoint.state import unique_state
from bitlathe._weight.weight import QuantizedWeight
from bitlathe.nn._slots import is_transposed, slots
from bitlathe.nn._tensor import QuantizedTensor
from bitlathe_core.format import StoredWeight, WeightInfo, pack_codes, unpack_codes

_TEXT = "model.language_model."


@dataclass(frozen=True)
class Outgoing:
    """A float tensor or a quantized weight. A matrix is [N, K], and experts are [E, N, K]."""

    key: str
    """Its name in the model."""
    source: Tensor | QuantizedWeight
    rows: Tensor | None = None
    """The outputs to write, in their order."""
    columns: Tensor | None = None
    """The order of the inputs in the file."""

    @property
    def info(self) -> WeightInfo | None:
        return self.source._info if isinstance(self.source, QuantizedWeight) else None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.source.shape)
        return shape if self.rows is None else (*shape[:-2], len(self.rows), shape[-1])

    def floats(self) -> Tensor:
        source = self.source
        values = (source if isinstance(source, Tensor) else source.dequantize()).detach()
        values = values if values.is_meta else values.cpu()
        values = values if self.rows is None else values[..., self.rows, :]
        return values if self.columns is None else values[..., self.columns]

    def holding(self, values: Tensor) -> Outgoing:
        return Outgoing(self.key, values)

    def outputs(self, index: Tensor) -> Outgoing:
        """Some rows of a matrix, or those elements of its bias."""
        if len(self.shape) == 1 or self.key.endswith("bias"):
            return self.holding(self.floats()[..., index])
        return replace(self, rows=index if self.rows is None else self.rows[index])

    def matrices(self) -> Iterable[Outgoing]:
        """Itself, or each of its experts."""
        if len(self.shape) < 3:
            return [self]
        return (replace(self, source=self.source[expert]) for expert in range(self.shape[0]))

    def stored(self) -> tuple[StoredWeight, Tensor | None]:
        """One quantized matrix, and the stored column for each of the file's if those differ."""
        weight = self.source
        assert isinstance(weight, QuantizedWeight)
        parts = (part.cpu() for part in weight._stored())
        stored = StoredWeight(*(part if self.rows is None else part[self.rows] for part in parts))
        plain = torch.arange(self.shape[-1])
        order = plain if (perm := weight.perm) is None else perm.cpu().argsort()
        order = order if self.columns is None else order[self.columns]
        return stored, None if torch.equal(order, plain) else order

    def refuse(self, format: str, limit: str, fix: str | None = None) -> NoReturn:
        """`limit` completes "and the format ..."."""
        kind = "is a float tensor"
        if info := self.info:
            kind = f"has {info.bits} bits and group_size={info.group_size} for {info.k} inputs"
        fix = fix or f"quantize the float model with format={format!r}"
        raise ValueError(f"save: {self.key} {kind}, and {format} {limit}; {fix}")


def model_tensors(model: Any) -> dict[str, Outgoing]:
    """Without those that are tied to another."""
    state, _ = unique_state(model, allow_meta=all(p.is_meta for p in model.parameters()))
    if adapter := next((key for key in state if ".lora_" in key), None):
        raise ValueError(
            f"save: the model has an adapter, at {adapter}; merge it into the float model and "
            "quantize that, as `bitlathe quantize --adapter` does"
        )
    transposed = {slot.key for slot in slots(model) if is_transposed(slot)}

    def source(key: str, tensor: Tensor) -> Tensor | QuantizedWeight:
        if isinstance(tensor, QuantizedTensor):
            return tensor.quantized
        return tensor.mT if key in transposed and not key.endswith("bias") else tensor

    return {key: Outgoing(key, source(key, tensor)) for key, tensor in state.items()}


def language_model(model: Any, format: str, known: Iterable[str]) -> dict[str, Outgoing]:
    """The tensors of a causal language model, or of that part of one that also takes images."""
    family = model.config.get_text_config().model_type
    if family not in known or model.get_output_embeddings() is None:
        raise ValueError(
            f"save: {format} is written for causal language models of the types "
            f"{', '.join(known)}, got a {type(model).__name__} of the type {family}; leave out "
            "format, or choose 'compressed-tensors'"
        )
    tensors = model_tensors(model)
    if not any(key.startswith(_TEXT) for key in tensors):
        return tensors
    others = {key for key in tensors if not key.startswith((_TEXT, "lm_head.", "mtp."))}
    if others and model.device.type != "meta":
        warnings.warn(
            f"only the language model is written as {format}, so {len(others)} tensors, such as "
            f"{min(others)}, are left out",
            stacklevel=2,
        )
    return {key.replace(_TEXT, "model."): it for key, it in tensors.items() if key not in others}


def config_content(config: Any, model: Any) -> dict[str, Any]:
    """What config.json would hold for the float model."""
    config = copy.deepcopy(config)
    for name in ("quantization_config", "quantization"):
        vars(config).pop(name, None)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    content: dict[str, Any] = json.loads(config.to_json_string())
    return content


def split_experts(tensors: Mapping[str, Outgoing], model: nn.Module) -> dict[str, Outgoing]:
    """With each `experts.gate_up_proj` as `gate_proj` and `up_proj`, and its bias likewise."""
    result = {}
    interleaved = not all(getattr(each, "is_concatenated", True) for each in model.modules())
    for key, tensor in tensors.items():
        if "experts.gate_up_proj" not in key:
            result[key] = tensor
            continue
        rows = torch.arange(tensor.shape[1])
        halves = rows.view(-1, 2).T if interleaved else rows.view(2, -1)
        for part, half in zip(("gate", "up"), halves, strict=True):
            result[key.replace("gate_up", part)] = tensor.outputs(half)
    return result


def exactly(values: Tensor, *dtypes: torch.dtype) -> Tensor | None:
    """The values in the first of these dtypes that holds them all."""
    casts = (values.to(dtype) for dtype in dtypes)
    return next((cast for cast in casts if torch.equal(cast.to(values.dtype), values)), None)


def regrouped(factors: Tensor, info: WeightInfo, size: int) -> Tensor:
    """One for each `size` inputs, which must not cross the weight's own groups."""
    return factors[:, torch.arange(0, info.k, size) // info.group_length]


def divides(size: int, info: WeightInfo) -> bool:
    return info.k % size == 0 and info.group_length % size == 0


def zero_points(scales: Tensor, offsets: Tensor) -> Tensor | None:
    """The whole numbers z with `offset = -z * scale`, or None. An empty group gets NaN."""
    zeros = (-offsets.double() / scales).round()
    return zeros if torch.equal(-zeros.nan_to_num(0, 0, 0) * scales, offsets.double()) else None


def words(stream: Tensor, info: WeightInfo, bits: int, dtype: torch.dtype) -> Tensor:
    """Each row's codes, `bits` wide, as 32-bit words."""
    if bits != info.bits:
        stream = pack_codes(unpack_codes(stream, info.bits, info.k), bits)
    return torch.nn.functional.pad(stream, (0, -stream.shape[1] % 4)).contiguous().view(dtype)
