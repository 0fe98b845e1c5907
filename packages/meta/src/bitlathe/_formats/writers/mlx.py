"""A folder for mlx-lm. `_formats/mlx.py` has the layout of its weights."""

from __future__ import annotations

import functools
import re
import warnings
from typing import Any

import torch
from torch import Tensor

from bitlathe._checkpoint.pieces import Piece
from bitlathe._conversion.mlx import Draft
from bitlathe._conversion.outgoing import (
    Outgoing,
    config_content,
    divides,
    exactly,
    language_model,
    regrouped,
    split_experts,
    words,
)
from bitlathe._conversion.rope import limited_context
from bitlathe._families.family import DRAFTER, Family, Mlx
from bitlathe._families.registry import FAMILIES
from bitlathe._formats.small_floats import FP4, e8m0
from bitlathe_core.format import group_factors

_WRITTEN = {family.model_type: family for family in FAMILIES if family.mlx.steps is not None}
_EXPERTS = re.compile(r"\.experts\.(\w+_proj)(?:_(bias))?$")


def plan(model: Any) -> tuple[dict[str, Any], list[Piece]]:
    """The config, and the tensors."""
    tensors = language_model(model, "mlx", _WRITTEN)
    family = _WRITTEN[model.config.get_text_config().model_type]
    config = _config(model, family, is_tied="lm_head.weight" not in tensors)
    pieces, kinds = [], {}
    for key, tensor in split_experts(tensors, model).items():
        if key.startswith(DRAFTER):  # mlx-lm has no use for it, and some releases are misled
            continue
        name = _name(key, family.mlx)
        if tensor.info is None:
            pieces.append(Piece.of(functools.partial(_floats, name, tensor, family.mlx)))
        else:
            layer = name.removesuffix(".weight")
            kinds[layer] = _kind(tensor)
            pieces.append(Piece.of(functools.partial(_quantized, layer, tensor)))
    listed = list(kinds.values())
    usual = max(listed, key=listed.count, default={"group_size": 64, "bits": 4, "mode": "affine"})
    quantization = usual | {layer: kind for layer, kind in kinds.items() if kind != usual}
    return config | {"quantization": quantization}, pieces


def _config(model: Any, family: Family, *, is_tied: bool) -> dict[str, Any]:
    config = model.config.get_text_config()
    draft = Draft(model, config, config_content(config, model))
    draft.content.update(architectures=[family.causal_lm], tie_word_embeddings=is_tied)
    if (activation := draft.content.get("hidden_act", "silu")) != "silu":
        draft.refuse("hidden_act", activation, "silu")
    for step in family.mlx.steps or ():
        step(draft)
    if draft.limits:
        draft.content["max_position_embeddings"] = min(draft.limits.values())
        draft.warnings.append(limited_context("mlx-lm", draft.limits))
    for message in draft.warnings if model.device.type != "meta" else ():
        warnings.warn(message, stacklevel=2)
    return draft.content


def _name(key: str, family: Mlx) -> str:
    name = _EXPERTS.sub(lambda match: f".switch_mlp.{match[1]}.{match[2] or 'weight'}", key)
    for ours, theirs in family.names.items():
        name = name.replace(ours, theirs)
    return family.prefix + name


def _floats(name: str, tensor: Outgoing, family: Mlx) -> dict[str, Tensor]:
    values = tensor.floats()
    if re.search(r"conv\w*\.weight$", name):
        values = values.mT  # channels come last
    elif family.plus_one and re.search(family.plus_one, name.removeprefix(family.prefix)):
        values = values.float() + 1
    # Beside float16 scales, any other dtype makes MLX compute in float32.
    is_kept = values.is_meta or not family.fits_float16 or name.endswith("A_log")
    half = None if is_kept else exactly(values, torch.float16)
    return {name: values if half is None else half}


def _kind(weight: Outgoing) -> dict[str, Any]:
    info = weight.info
    assert info
    if info.encoding.table == FP4.table and divides(32, info):
        return {"group_size": 32, "bits": 4, "mode": "mxfp4"}
    if info.encoding.table is not None:
        weight.refuse("mlx", "holds no table of values but MXFP4's")
    if info.k % 32:
        fix = f"keep it in float, with skip=[{weight.key.removesuffix('.weight')!r}]"
        weight.refuse("mlx", "needs a multiple of 32 inputs", fix)
    size = next((size for size in (128, 64, 32) if divides(size, info)), None)
    if size is None:
        weight.refuse("mlx", "needs groups of 32, 64 or 128")
    return {"group_size": size, "bits": 8 if info.bits == 7 else info.bits, "mode": "affine"}


def _quantized(layer: str, weight: Outgoing) -> dict[str, Tensor]:
    info, kind = weight.info, _kind(weight)
    assert info
    parts = []
    for matrix in weight.matrices():
        stored, order = matrix.stored()
        if order is not None:
            weight.refuse("mlx", "cannot hold the order of its inputs")
        each = [
            regrouped(it.float(), info, kind["group_size"]) for it in group_factors(stored, info)
        ]
        parts.append((words(stored.codes, info, kind["bits"], torch.int32), torch.stack(each)))
    codes = torch.stack([codes for codes, _ in parts]).view(*weight.shape[:-1], -1)
    factors = torch.stack([factors for _, factors in parts], 1).view(2, *weight.shape[:-1], -1)
    tensors = {f"{layer}.weight": codes.view(torch.uint32)}
    if kind["mode"] == "mxfp4":
        if factors[1].any() or (exponents := e8m0(2 * factors[0])) is None:
            weight.refuse("mlx", "needs powers of two as the scales of MXFP4")
        return tensors | {f"{layer}.scales": exponents}
    narrow = exactly(factors, torch.float16, torch.bfloat16)
    if narrow is None and info.encoding.block_groups:
        weight.refuse("mlx", "has no two-level scales")
    scales, biases = factors if narrow is None else narrow
    return tensors | {f"{layer}.scales": scales, f"{layer}.biases": biases}
