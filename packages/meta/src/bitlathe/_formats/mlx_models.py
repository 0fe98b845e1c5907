"""Undoing mlx-lm's own arrangement of a model's tensors, which affects the float ones too."""

from __future__ import annotations

import re
import warnings
from dataclasses import replace
from typing import Any

from bitlathe._conversion.arranging import computed, concatenate
from bitlathe._conversion.entry import Entry
from bitlathe._conversion.settings import Settings
from bitlathe._families.family import DRAFTER, Mlx
from bitlathe._families.registry import family_of_type
from bitlathe_core.errors import CheckpointError

_EXPERTS = re.compile(r"\.(?:switch_mlp|experts|experts\.switch_glu)\.(gate|up|down)_proj\.(\w+)$")
_TEXT = "language_model."


def restore(config: Settings, entries: dict[str, Entry]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The config and the entries, as transformers would have saved them."""
    if config.get("text_config") and any(name.startswith(_TEXT + "model.") for name in entries):
        config, entries = _language_model(config, entries)
    family = family_of_type(model_type := config.get("model_type"))
    mlx = family.mlx if family else Mlx()
    if not mlx.is_readable:
        config.refuse("model_type", model_type, "models whose norms mlx-lm alters in a known way")
    if config.get("rope_traditional"):
        config.refuse("rope_traditional", True, "false")
    restored = {}
    for name, entry in entries.items():
        name = name.removeprefix(mlx.prefix)
        if name.startswith(DRAFTER):  # mlx-lm drops it, so nothing says how its norms are stored
            continue
        if re.search(r"conv\w*\.weight$", name) and len(entry.shape) == 3:  # channels come last
            outputs, width, inputs = entry.shape
            entry = computed(entry, lambda values: values.mT, (outputs, inputs, width))
        elif mlx.plus_one and re.search(mlx.plus_one, name):
            entry = computed(entry, lambda values: values - 1)
        name = _EXPERTS.sub(r".experts.\1_proj_\2", name).replace("_proj_weight", "_proj")
        restored[name] = replace(entry, outputs_first=True)
    for name in [name for name in restored if name.endswith(".embed_q.weight")]:
        _join_latent_attention(restored, name.removesuffix("embed_q.weight"))
    return dict(config.values), restored


def _language_model(
    config: Settings, entries: dict[str, Entry]
) -> tuple[Settings, dict[str, Entry]]:
    """mlx-lm runs only this part of a model that also takes images, and may keep no other."""
    from bitlathe._base.transformers_internals import causal_class_name

    text = config.section("text_config")
    family = str(text.get("model_type"))
    if (kind := causal_class_name(family)) is None:
        text.refuse("a text_config of the model_type", family, "transformers' language models")
    kept = {name.removeprefix(_TEXT): e for name, e in entries.items() if name.startswith(_TEXT)}
    if others := sorted(name for name in entries if not name.startswith(_TEXT)):
        warnings.warn(
            f"{config.file.parent}: only the language model of an MLX checkpoint is loaded, so "
            f"{len(others)} tensors, such as {others[0]}, are left out",
            stacklevel=2,
        )
    shared = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")
    values = {**text.values} | {
        key: config.get(key) for key in shared if config.get(key) is not None
    }
    values["architectures"] = [kind]
    values["tie_word_embeddings"] = "lm_head.weight" not in kept
    return Settings(config.file, values), kept


def _join_latent_attention(entries: dict[str, Entry], stem: str) -> None:
    """`kv_b_proj` is cut in two for each head, and the keys' half is transposed."""
    name, keys = f"{stem}kv_b_proj.weight", entries.pop(f"{stem}embed_q.weight")
    values = entries.pop(f"{stem}unembed_out.weight", None)
    if values is None or len(keys.shape) != 3:
        raise CheckpointError(f"{keys.file} lacks a half of {name} for each head")
    heads, rank, size = keys.shape
    whole = concatenate(name, [computed(keys, lambda k: k.mT, (heads, size, rank)), values], 1)
    entries[name] = computed(whole, lambda rows: rows, (heads * whole.shape[1], rank))
