"""A folder for vLLM, SGLang and transformers. `_formats/compressed_tensors.py` has the layout.

The format holds more than vLLM's kernels take, and only what they take is written.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitlathe._base.extras import beside_language_model
from bitlathe._base.transformers_internals import as_published
from bitlathe._checkpoint.pieces import Piece
from bitlathe._conversion.outgoing import (
    Outgoing,
    config_content,
    divides,
    exactly,
    model_tensors,
    regrouped,
    words,
    zero_points,
)
from bitlathe._families.family import DRAFTER
from bitlathe.nn._activation import ScaledActivation
from bitlathe_core.format import group_factors, pack_codes

_FORMAT = "compressed-tensors"
_EXPERTS = r".*\.experts\.\d+\.\w+$"
_SHARED = r".*\.shared_experts?\.\w+$"
"""SGLang may run such an expert as one more of the routed ones."""
_JOINED = {
    "qkv_proj": r"[qkv]_proj$",
    "gate_up_proj": r"(?<!\d\.)(gate_proj|up_proj)$",
    "w13": r"(?<!\d\.)(w1|w3)$",
    "in_proj_qkvz": r"in_proj_(qkv|z)$",
    "in_proj_ba": r"in_proj_[ab]$",
    "fused_qkv_a_proj_with_mqa": r"(q_a_proj|kv_a_proj_with_mqa)$",
}
"""vLLM and SGLang join the layers of a module that match one of these, under that name."""


class _Scheme(NamedTuple):
    bits: int
    group_size: int | None
    symmetric: bool


def plan(model: Any) -> tuple[dict[str, Any], list[Piece]]:
    """The config, and the tensors."""
    modules, pieces, weights = dict(model.named_modules()), [], {}
    schemes: dict[str, _Scheme | None] = {}
    own_names = {}  # transformers looks a layer up by its own name, and vLLM by that in the file
    beside = beside_language_model(model)
    for name, tensor in _published(model).items():
        layer, owner = name.removesuffix(".weight"), tensor.key.rpartition(".")[0]
        is_embedding, is_expert = isinstance(modules[owner], nn.Embedding), _is_expert(tensor)
        if isinstance(modules[owner], ScaledActivation):
            tensor.refuse(_FORMAT, "has no scales for an activation")
        if tensor.info is None or is_embedding or modules[owner] in beside:
            pieces.append(Piece.of(functools.partial(_floats, name, tensor, model.dtype)))
            if len(tensor.shape) == 2 and not (is_embedding or name.startswith(DRAFTER)):
                schemes[layer], own_names[layer] = None, owner
            continue
        if not (isinstance(modules[owner], nn.Linear) or is_expert) or len(tensor.shape) != 2:
            fix = f"keep it in float, with skip=[{owner!r}], or choose another format"
            tensor.refuse(_FORMAT, f"has no layout for a {type(modules[owner]).__name__}", fix)
        scheme = _scheme(tensor)
        if (is_expert or re.match(_SHARED, layer)) and not scheme.symmetric:
            tensor.refuse(_FORMAT, "is run only with symmetric experts")
        schemes[layer], own_names[layer] = scheme, owner
        weights[layer] = tensor
    _unify_fused(schemes)
    for layer, tensor in weights.items():
        shared = schemes[layer]
        assert shared
        pieces.append(Piece.of(functools.partial(_packed, layer, tensor, shared, model.dtype)))
    head = next((n for n, m in modules.items() if m is model.get_output_embeddings()), None)
    if head is not None and head not in own_names.values():  # it is tied
        schemes[head], own_names[head] = None, head
    config = config_content(model.config, model)
    description = _description(schemes, own_names, head)
    # The two servers rename a tower's layers, and build a drafter with the model's settings.
    whole = {name for name, it in modules.items() if beside.issuperset(it.modules())}
    towers = sorted(name for name in whole if name.rpartition(".")[0] not in whole)
    description["ignore"] += [rf"re:(.*\.)?{name.rpartition('.')[2]}\..*" for name in towers]
    return config | {"quantization_config": description}, pieces


def _is_expert(tensor: Outgoing) -> bool:
    return tensor.key.endswith(("experts.gate_up_proj", "experts.down_proj"))


def _published(model: Any) -> dict[str, Outgoing]:
    """Under the names of the model's float checkpoints, which hold experts one by one.

    transformers converts stand-ins, whose values then say which part each name is for.
    """
    parts: list[Outgoing] = []
    stand_ins, whole = {}, {}
    for key, tensor in model_tensors(model).items():
        stand_ins[key] = torch.empty(tensor.shape, device="meta")
        if _is_expert(tensor):
            halves = torch.arange(tensor.shape[1]).view(1 + ("gate_up" in key), -1)
            first = len(parts)
            parts += [expert.outputs(half) for expert in tensor.matrices() for half in halves]
            stand_ins[key] = torch.arange(first, len(parts)).view(-1, len(halves), 1)
        whole[id(stand_ins[key])] = tensor
    published, state = {}, model.state_dict(keep_vars=True)
    for name, value in as_published(model, stand_ins).items():
        if id(value) in whole:
            tensor = whole[id(value)]
            is_float = tensor.info is None  # it lies as the model holds it
            published[name] = tensor.holding(state[tensor.key]) if is_float else tensor
        elif not value.is_meta and value.numel() == 1:
            published[name] = parts[int(value)]
        else:
            raise ValueError(
                f"save: transformers rearranges {name} of a {type(model).__name__} as it saves, "
                f"which cannot be done for {_FORMAT}; leave out format, or choose another"
            )
    return published


def _floats(name: str, tensor: Outgoing, dtype: torch.dtype) -> dict[str, Tensor]:
    """The servers take no quantized embeddings or towers, so those are written as their values."""
    values = tensor.floats()
    narrow = exactly(values, dtype) if tensor.info else None
    return {name: values if narrow is None else narrow}


def _scheme(weight: Outgoing) -> _Scheme:
    info = weight.info
    assert info
    if info.encoding.table is not None or info.encoding.block_groups:
        weight.refuse(_FORMAT, "has no tables of values or two-level scales")
    stored, order = weight.stored()
    if order is not None:
        weight.refuse(_FORMAT, "is run only with its inputs in their own order")
    zeros = zero_points(*group_factors(stored, info))
    if zeros is None or (zeros < 0).any() or (zeros >= 2**info.bits).any():
        weight.refuse(_FORMAT, "holds only offsets that are a code times the scale")
    symmetric = bool(((zeros == 2 ** (info.bits - 1)) | zeros.isnan()).all())
    if not (info.bits == 4 or (info.bits == 8 and symmetric)):
        weight.refuse(_FORMAT, "is run only with 4 bits, or with 8 symmetric ones")
    if info.group_size is None:
        return _Scheme(info.bits, None, symmetric)
    size = next((size for size in (128, 64, 32) if divides(size, info)), None)
    if size is None and info.groups > 1:
        weight.refuse(_FORMAT, "is run only with whole rows, or whole groups of 32, 64 or 128")
    return _Scheme(info.bits, size, symmetric)


def _packed(layer: str, weight: Outgoing, scheme: _Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    info, (stored, _) = weight.info, weight.stored()
    assert info
    size = scheme.group_size or info.k
    scales, offsets = (regrouped(each, info, size) for each in group_factors(stored, info))
    cast = exactly(scales, dtype)  # transformers dequantizes experts in the dtype of their scales
    tensors = {
        "packed": words(stored.codes, info, info.bits, torch.int32),
        "scale": scales if cast is None else cast,
        "shape": torch.tensor(weight.shape),
    }
    if not scheme.symmetric:
        zeros = zero_points(scales, offsets)
        assert zeros is not None
        stream = pack_codes(zeros.nan_to_num(0).byte().T, info.bits)
        tensors["zero_point"] = words(stream, info, info.bits, torch.int32).T
    return {f"{layer}.weight_{part}": tensor for part, tensor in tensors.items()}


def _unify_fused(schemes: dict[str, _Scheme | None]) -> None:
    """Gives the layers that vLLM joins one scheme, with the smallest of their groups."""
    joined: dict[tuple[str, str], list[str]] = {}
    for layer, pattern in itertools.product(schemes, _JOINED.values()):
        if match := re.search(pattern, layer):
            joined.setdefault((layer[: match.start()], pattern), []).append(layer)
    experts = [layer for layer in schemes if re.match(_EXPERTS, layer)]
    if any(schemes[layer] for layer in experts):
        experts += [layer for layer in schemes if schemes[layer] and re.match(_SHARED, layer)]
    if experts:
        joined["", _EXPERTS] = experts
    for layers in joined.values():
        own = [schemes[layer] for layer in layers]
        kinds = [scheme and (scheme.bits, not scheme.group_size) for scheme in own]
        for layer, kind in zip(layers, kinds, strict=True):
            if kind != kinds[0]:
                raise ValueError(
                    f"save: {layers[0]} and {layer} share a scheme in {_FORMAT}, so they must be "
                    "quantized alike; give them the same per_layer and skip"
                )
        if quantized := [scheme for scheme in own if scheme]:
            finest = min(quantized, key=lambda scheme: scheme.group_size or 0)
            symmetric = all(scheme.symmetric for scheme in quantized)
            schemes |= dict.fromkeys(layers, finest._replace(symmetric=symmetric))


def _description(
    schemes: Mapping[str, _Scheme | None], own_names: Mapping[str, str], head: str | None
) -> dict[str, Any]:
    """The commonest scheme is for every other linear layer, which keeps the config short."""
    names: dict[_Scheme | None, dict[str, None]] = {}
    for layer, scheme in schemes.items():
        # transformers finds the experts' scheme by a pattern, and vLLM may rename their layers.
        targets = [f"re:{_EXPERTS}"] if re.match(_EXPERTS, layer) else [layer, own_names[layer]]
        # SGLang takes the first target that matches a joined layer, which may be "Linear".
        for joined, pattern in _JOINED.items():
            targets += [re.sub(pattern, joined, it) for it in targets if not it.startswith("re:")]
        names.setdefault(scheme, {}).update(dict.fromkeys(targets))
    if not names.keys() - {None}:  # the format needs a group, even if every layer is ignored
        names[_Scheme(4, 128, True)] = {}
    groups = sorted((s for s in names if s is not None), key=lambda scheme: len(names[scheme]))
    others = (head, f"re:{_EXPERTS}")  # to vLLM, these are no Linear
    names[groups[-1]] = dict.fromkeys(["Linear", *(it for it in names[groups[-1]] if it in others)])
    return {
        "quant_method": _FORMAT,
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{index}": {
                "format": "pack-quantized",
                "targets": list(names[scheme]),
                "weights": {
                    "type": "int",
                    "num_bits": scheme.bits,
                    "strategy": "group" if scheme.group_size else "channel",
                    "group_size": scheme.group_size,
                    "symmetric": scheme.symmetric,
                    "dynamic": False,
                },
            }
            for index, scheme in enumerate(groups)
        },
        "ignore": list(names.get(None, ())),
    }
