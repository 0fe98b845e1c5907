"""Giving entries the names of a transformers model, by its own rules for older checkpoints."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from bitlathe._base import transformers_internals as internals
from bitlathe._conversion.entry import Entry
from bitlathe_core.errors import CheckpointError


def renamed(entries: Mapping[str, Entry], model: Any, *, experts: bool) -> dict[str, Entry]:
    """With `experts`, those stored one by one get the names that `with_fused_experts` joins."""
    state, rules = model.state_dict(keep_vars=True), internals.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, internals.WeightRenaming)]
    converters = [rule for rule in rules if experts and isinstance(rule, internals.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result: dict[str, Entry] = {}
    for name in sorted(entries, key=internals.dot_natural_key):
        entry = entries[name]
        key, pattern = internals.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        if key not in state and (pattern or ".experts." not in key):
            key = name
        elif pattern and not entry.outputs_first:  # or else its reader has said how it lies
            rule, (module, _, part) = by_pattern[pattern], key.rpartition(".")
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
            if steps == [("MergeModulelist", 0), ("Concatenate", 1)]:
                part = ("gate_proj", "up_proj")[rule.source_patterns.index(pattern)]
            elif steps != [("MergeModulelist", 0)]:
                raise CheckpointError(
                    f"{entry.file}: transformers rearranges {name} by {[s[0] for s in steps]}, "
                    "which bitlathe cannot do; quantize the float model instead"
                )
            key = ".".join([module, *re.findall(r"\.(\d+)\.", name)[-1:], part, "weight"])
        if key in result:
            raise CheckpointError(f"{entry.file}: {name} is a second tensor for {key}")
        result[key] = entry
    return result
