"""Which of a model's parameters to quantize, and to how many bits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import nn

from bitlathe._base.arguments import check_bits, check_flag, check_group_size, check_scale_bits
from bitlathe._base.extras import beside_language_model
from bitlathe._base.torch_internals import Convolution
from bitlathe._quantizer.formats import Format, Request, check_names, choose_format
from bitlathe._weight.rounding import Scheme
from bitlathe.nn._layers import float_class, is_conv1d
from bitlathe.nn._offload import is_offloaded
from bitlathe.nn._slots import Slot, is_transposed, slots
from bitlathe.nn._tensor import DTYPES, QuantizedTensor


@dataclass
class QuantizeOptions:
    """The checked arguments of `quantize`."""

    bits: int = 4
    group_size: int | None = 64
    head_bits: int | None = None
    skip: Iterable[str] = ()
    per_layer: Mapping[str, int] | None = None
    exact: bool = False
    scale_bits: int = 16
    format: str | None = None
    gguf_type: str | None = None

    def __post_init__(self) -> None:
        name = "quantize"
        self.bits = check_bits(name, self.bits)
        self.group_size = check_group_size(name, self.group_size)
        if self.head_bits is not None:
            self.head_bits = check_bits(name, self.head_bits, "head_bits")
        check_flag(name, "exact", self.exact)
        skip = () if self.skip is None else self.skip
        self.skip = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else [*skip]
        if not isinstance(self.per_layer, Mapping | None):
            raise TypeError(
                f"{name}: per_layer must map names or patterns to bits, as in "
                f"{{'*.down_proj': 6}}, got {self.per_layer!r}"
            )
        self.per_layer = {
            pattern: check_bits(name, bits, f"per_layer[{pattern!r}]")
            for pattern, bits in (self.per_layer or {}).items()
        }
        for pattern in (*self.skip, *self.per_layer):
            if not isinstance(pattern, str):
                raise TypeError(
                    f"{name}: skip and per_layer take module names or glob patterns, "
                    f"got {pattern!r}"
                )
        self.scale_bits = check_scale_bits(name, self.scale_bits)
        self.format, self.gguf_type = check_names(self.format, self.gguf_type, self.bits)
        rules = self.rules()
        self.bits, self.group_size = rules.bits, rules.group_size

    def rules(self) -> Format:
        widths = {f"per_layer[{key!r}]": bits for key, bits in (self.per_layer or {}).items()}
        if self.head_bits is not None:
            widths["head_bits"] = self.head_bits
        usual = self.bits, self.group_size
        return choose_format(self.format, self.gguf_type, usual, self.scale_bits, widths)


class Target(NamedTuple):
    """A parameter to quantize, with every place that shares it."""

    slots: list[Slot]
    scheme: Scheme
    transposed: bool
    is_head: bool
    is_pinned: bool
    """Whether `per_layer` gave its bits."""


@dataclass
class Plan:
    targets: list[Target] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


def make_plan(
    model: nn.Module, settings: QuantizeOptions, ties: Mapping[str, str] | None = None
) -> Plan:
    """`ties` maps the keys of parameters that are yet to be tied to the keys of their sources."""
    plan, per_layer = Plan(), settings.per_layer or {}
    everything = {slot.key: slot for slot in slots(model)}
    _check_patterns(model, everything, "skip", settings.skip)
    _check_patterns(model, everything, "per_layer", per_layer)
    for name, module in model.named_modules():
        if _is_layer(module) and "weight" not in module._parameters:
            plan.skipped[name] = "its weight is computed, by a parametrization or by pruning"

    sharing: dict[int, list[Slot]] = {}
    for key, slot in everything.items():
        source = everything.get((ties or {}).get(key, key), slot)
        if nn.parameter.is_lazy(slot.tensor) or slot.tensor.ndim >= 2:
            sharing.setdefault(id(source.tensor), []).append(slot)

    heads, reloaded = _heads(model), _reloaded_as_floats(model)
    rules, config = settings.rules(), getattr(model, "config", None)
    if settings.format is not None and config is not None and hasattr(config, "get_text_config"):
        config = config.get_text_config()
    beside = beside_language_model(model) if settings.format else set()
    for group in sharing.values():
        widths = {_width(slot.key, per_layer) for slot in group} - {None}
        reasons = {
            slot.name: reason for slot in group if (reason := _reason(slot, settings, bool(widths)))
        }
        if not widths:
            why = "sentence-transformers would load it again as floats"
            reasons |= {slot.name: why for slot in group if slot.module in reloaded}
        if reasons:
            tied = f"it shares its weight with {next(iter(reasons))}, which is skipped"
            plan.skipped |= {slot.name: reasons.get(slot.name, tied) for slot in group}
            continue
        if len(widths) > 1:
            names = " and ".join(slot.name for slot in group)
            raise ValueError(f"quantize: {names} share a weight, so per_layer must give one width")
        is_head = any(slot.module in heads for slot in group)
        bits = next(iter(widths), None) or (settings.head_bits if is_head else None)
        transposed = all(map(is_transposed, group))
        inputs = group[0].tensor.shape[-2 if transposed else -1]
        scheme = rules.scheme(
            Request(group, inputs, bits, is_head, config, group[0].module in beside)
        )
        if isinstance(scheme, str):
            plan.skipped |= {slot.name: scheme for slot in group}
        else:
            plan.targets.append(Target(group, scheme, transposed, is_head, bool(widths)))
    schemes = {slot.name: target.scheme for target in plan.targets for slot in target.slots}
    rules.check(dict.fromkeys(plan.skipped) | schemes)
    for name in schemes:
        plan.skipped.pop(name, None)
    return plan


def _matches(key: str, pattern: str) -> int:
    """How deep in a parameter's path the pattern matches; 0 if it does not. Parents count."""
    parts = key.split(".")
    paths = (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    found = (d for d, path in enumerate(paths, 1) if path == pattern or fnmatchcase(path, pattern))
    return next(found, 0)


def _width(key: str, per_layer: Mapping[str, int]) -> int | None:
    """The match that names the innermost module wins; then a plain name; then the first."""
    ranks = {
        pattern: (depth, f"{key}.".startswith(f"{pattern}."))
        for pattern in per_layer
        if (depth := _matches(key, pattern))
    }
    return per_layer[max(ranks, key=ranks.__getitem__)] if ranks else None


def _check_patterns(
    model: nn.Module, keys: Iterable[str], argument: str, patterns: Iterable[str]
) -> None:
    names = [*keys, *(name for name, _ in model.named_modules())]
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            wider = f"*.{pattern}"
            works = any(_matches(name, wider) for name in names)
            fix = f"try {wider!r}" if works else "model.named_modules() lists the names"
            raise ValueError(f"quantize: {pattern!r} in {argument} matches no module; {fix}")


def _heads(model: nn.Module) -> set[nn.Module]:
    heads = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) or name.rpartition(".")[2] == "lm_head":
            heads.add(module)
        if hasattr(type(module), "get_output_embeddings"):
            heads.add(module.get_output_embeddings())
    return heads


def _reloaded_as_floats(model: nn.Module) -> set[nn.Module]:
    """The layers of sentence-transformers' own modules, such as Dense."""
    owners = [m for m in model.modules() if type(m).__module__.startswith("sentence_transformers.")]
    return {child for owner in owners for child in owner.children() if _is_layer(child)}


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(float_class(type(module)))


def _is_experts(slot: Slot) -> bool:
    words = f"{type(slot.module).__name__} {slot.key}".lower()
    is_named = "expert" in words or "moe" in words or hasattr(slot.module, "num_experts")
    is_convolution = isinstance(slot.module, Convolution)
    return slot.tensor.ndim == 3 and min(slot.tensor.shape) > 1 and is_named and not is_convolution


def _reason(slot: Slot, settings: QuantizeOptions, has_width: bool) -> str | None:
    """Why a parameter stays as it is, or None."""
    module, tensor = slot.module, slot.tensor
    for pattern in settings.skip:
        if _matches(slot.key, pattern):
            return f"it matches {pattern!r} in skip"
    if nn.parameter.is_lazy(tensor):
        return "it is a lazy layer that has not run yet"
    if isinstance(tensor, QuantizedTensor):
        return f"it is already quantized, to {tensor.bits} bits"
    if type(tensor) is not nn.Parameter or tensor.layout != torch.strided:
        return f"it is a {type(tensor).__name__} of layout {tensor.layout}, not a plain parameter"
    if tensor.dtype not in DTYPES:
        return f"its dtype is {tensor.dtype}"
    if is_offloaded(module):
        return "it is offloaded; pass a BitlatheConfig to from_pretrained instead"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites its weight at each call"
    if "lora_" in slot.key:
        return "it is part of an adapter"
    if "relative_attention_bias" in slot.key and not has_width:
        return "it is a small table of attention biases"
    is_weight = _is_layer(module) and slot.attribute == "weight" and tensor.ndim == 2
    is_named = tensor.ndim == 3 and len(tensor) and slot.key in (settings.per_layer or {})
    if not (is_weight or is_named or _is_experts(slot)):
        return f"it belongs to a {type(module).__name__}: no linear layer, embedding or experts"
    return None
