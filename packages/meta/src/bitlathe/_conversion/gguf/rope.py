"""transformers' `rope_parameters`, and the keys and tensors with which llama.cpp rotates alike."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import Step
from bitlathe._conversion.rope import attention_factor, stretch, yarn_divisors, yarn_gain

_HEAD = "attention.key_length"


def rope(*takes: str) -> Step:
    """Of whole heads, whose scores have the usual scale.

    `takes` has what llama.cpp's architecture applies beyond linear scaling and YaRN's defaults:
    "llama3", "longrope", "beta_fast" or "beta_slow". With "truncate", that setting is only stated.
    """

    def read(source: Source) -> None:
        keys, size = source.keys, source.config["head_dim"]
        if (value := keys.integer("rope.dimension_count", default=size)) != size:
            keys.refuse("rope.dimension_count", value, f"that of a whole head, {size}")
        if keys.get("attention.scale") and "attention_multiplier" not in source.config:
            keys.refuse("attention.scale", keys.get("attention.scale"), "models without it")
        source.config["rope_parameters"] = rope_parameters(source, size)

    def write(draft: Draft) -> None:
        given = draft.config.rope_parameters
        state_rope(draft, given.get("full_attention", given), draft.size(_HEAD), takes)

    return Step(read, write)


def partial_rope(*takes: str) -> Step:
    """Of the first part of each head."""

    def read(source: Source) -> None:
        head = source.config["head_dim"]
        size = source.keys.integer("rope.dimension_count", default=head)
        if size > head:
            source.keys.refuse("rope.dimension_count", size, f"up to a whole head, {head}")
        # transformers rounds the product down, so the fraction must not fall short.
        fraction = size / head if int(size / head * head) == size else (size + 0.5) / head
        parameters = rope_parameters(source, size)
        source.config["rope_parameters"] = parameters | {"partial_rotary_factor": fraction}

    def write(draft: Draft) -> None:
        given = draft.config.rope_parameters
        size = int(draft.size(_HEAD) * given.get("partial_rotary_factor", 1))
        state_rope(draft, given, size, takes)

    return Step(read, write)


def even_sections(size: int) -> list[int]:
    """Of the frequencies that follow time, height and width. Text has one position on all."""
    return [(size // 2 + 2 - axis) // 3 for axis in range(3)]


def _write_axes(draft: Draft) -> None:
    given = draft.config.rope_parameters.get("mrope_section")
    sections = given or even_sections(draft.size("rope.dimension_count"))
    draft.keys["rope.dimension_sections"] = [*sections, 0][:4]


THREE_AXES = Step(write=_write_axes)
"""For a model that also takes images. On text alone, its rotation is the ordinary one."""


def rope_parameters(source: Source, size: int) -> dict[str, Any]:
    """`size` is how much of a head is rotated. It removes the tensors that it reads.

    llama.cpp ignores the keys `yarn_attn_factor`, `yarn_beta_fast` and their like, so this does.
    """
    keys, context = source.keys, source.config["max_position_embeddings"]
    theta = keys.number("rope.freq_base", default=10000.0)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    original = keys.integer("rope.scaling.original_context_length", default=context)
    gain = keys.number("rope.scaling.attn_factor", default=1.0)
    kinds = ("none", "linear", "yarn", "longrope")
    kind = keys.word("rope.scaling.type", among=kinds, default="linear")
    names = "rope.scaling.factor", "rope.scale_linear"
    factor = keys.number(*names) if kind != "none" and keys.get(*names) else 1.0
    if source.named("^rope_(freqs|factors_long)") and factor != 1:
        keys.refuse(names[0], factor, "one kind of scaling, and it has a tensor of factors too")
    if "rope_factors_long.weight" in source.tensors:
        short, long = (divisors(source, f"rope_factors_{n}", size) for n in ("short", "long"))
        return rope | _by_frequency(short, long, original, context, gain)
    if kind == "yarn" and factor != 1:
        truncates = keys.get("rope.scaling.yarn_truncate") is not False
        rope |= {"original_max_position_embeddings": original, "truncate": truncates}
        gain *= 1 + 0.1 * math.log(max(factor, 1))
        return rope | {"rope_type": "yarn", "factor": factor, "attention_factor": gain}
    if gain != 1:
        keys.refuse("rope.scaling.attn_factor", gain, "1, except with YaRN and LongRoPE")
    if "rope_freqs.weight" in source.tensors:
        return rope | _from_divisors(divisors(source, "rope_freqs", size), theta, context)
    return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}


def divisors(source: Source, name: str, size: int) -> Tensor:
    """A number for each frequency."""
    entry = source.tensors.pop(f"{name}.weight", None)
    if entry is None or entry.shape != (size // 2,):
        source.keys.refuse(f"{name} of shape", entry and list(entry.shape), f"[{size // 2}]")
    values: Tensor = entry.read().double()
    if not ((values > 0) & values.isfinite()).all():
        source.keys.refuse(name, values.tolist(), "positive numbers")
    return values


def _from_divisors(stored: Tensor, theta: float, context: int) -> dict[str, Any]:
    """The scaling that transformers calls llama3 is stored as its outcome."""
    rope = {
        "rope_type": "llama3",
        "factor": float(stored.max()),
        "original_max_position_embeddings": 8192,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    usual = _llama3_divisors(rope | {"rope_theta": theta}, 2 * len(stored))
    if context > 8192 and torch.allclose(stored, usual, rtol=1e-4):
        return rope
    return _by_frequency(stored, stored, context, context, 1.0)


def _by_frequency(
    short: Tensor, long: Tensor, original: int, context: int, gain: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "factor": max(1.0, context / original),
        "attention_factor": gain,
        "original_max_position_embeddings": original,
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
    }


def state_rope(
    draft: Draft, rope: Mapping[str, Any], size: int, takes: Collection[str] = ()
) -> None:
    """`size` is how much of a head is rotated, and `takes` is as for `rope`."""
    keys, kind = draft.keys, rope["rope_type"]
    keys |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": size}
    if kind == "linear":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    elif kind == "yarn" and not rope.get("truncate", True) and "longrope" in takes:
        each = yarn_divisors(rope, size, keys["context_length"]).tolist()
        _longrope(draft, rope, each, each)
    elif kind == "yarn":
        _yarn(draft, rope, takes)
    elif kind == "llama3" and kind in takes:
        draft.add("rope_freqs.weight", _llama3_divisors(rope, size))
    elif kind == "longrope" and kind in takes:
        _longrope(draft, rope, rope["short_factor"], rope["long_factor"])
    elif kind not in ("default", "dynamic"):  # the latter changes nothing within the context
        tensors = [name for name in ("llama3", "longrope") if name in takes]
        draft.refuse("rope_type", kind, ", ".join(["default", "linear", "yarn", *tensors]))


def _longrope(draft: Draft, rope: Mapping[str, Any], short: list[float], long: list[float]) -> None:
    original = rope["original_max_position_embeddings"]
    draft.keys.update({
        "rope.scaling.type": "longrope",
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": attention_factor(rope, draft.size("context_length")),
    })  # fmt: skip
    draft.add("rope_factors_long.weight", torch.tensor(long))
    draft.add("rope_factors_short.weight", torch.tensor(short))
    if short != long:  # llama.cpp chooses by the context that it reserves, and not by the text
        draft.limits["change of LongRoPE's factors"] = original


def _yarn(draft: Draft, rope: Mapping[str, Any], takes: Collection[str]) -> None:
    keys, context = draft.keys, draft.keys["context_length"]
    factor = stretch(rope, context)
    keys |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.attn_factor": attention_factor(rope, context) / yarn_gain(factor),
    }
    for name, usual in (("beta_fast", 32.0), ("beta_slow", 1.0)):
        keys[f"rope.scaling.yarn_{name}"] = beta = float(rope.get(name) or usual)
        if beta != usual and name not in takes:
            draft.refuse(name, beta, str(usual))
    if not rope.get("truncate", True):
        if "truncate" not in takes:
            draft.refuse("truncate", False, "True")
        keys["rope.scaling.yarn_truncate"] = False
        draft.warnings.append(
            "the file states YaRN's truncate=False, as llama.cpp's converter does; a llama.cpp "
            "that ignores that key rotates a few frequencies otherwise"
        )


def _llama3_divisors(rope: Mapping[str, Any], size: int) -> Tensor:
    """The divisor of each frequency."""
    frequencies = rope["rope_theta"] ** -(torch.arange(0, size, 2).double() / size)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept: Tensor = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.reciprocal((1 - kept) / rope["factor"] + kept)
