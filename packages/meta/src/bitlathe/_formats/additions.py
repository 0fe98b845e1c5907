"""Modules that a checkpoint has and transformers' class lacks: a drafter, and AWQ's activations."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from bitlathe._checkpoint.files import OpenFile
from bitlathe._checkpoint.location import Folder
from bitlathe._conversion.entry import FLOAT, Checkpoint, Entry
from bitlathe._conversion.settings import Settings
from bitlathe._families.family import DRAFTER
from bitlathe._families.registry import family_of_type
from bitlathe._formats.matching import Match
from bitlathe._formats.tensors import Tensors
from bitlathe.nn._activation import ScaledActivation
from bitlathe.nn._slots import slots
from bitlathe_core.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MOST_LAYERS = 16


def add_scaled_activations(model: PreTrainedModel, entries: Mapping[str, Entry]) -> None:
    """On the meta device."""
    for name, entry in entries.items():
        if re.search(r"\.(act|gelu_impl)\.scales$", name) and len(entry.shape) == 1:
            with suppress(AttributeError), torch.device("meta"):  # it is reported as a stray
                act = model.get_submodule(path := name.removesuffix(".scales"))
                if not act.state_dict():
                    model.set_submodule(path, ScaledActivation(act, entry.shape[0], model.dtype))


def add_drafter(model: PreTrainedModel, entries: Mapping[str, Entry]) -> Match | None:
    """Gives the model `mtp`, on the meta device, if the checkpoint has all of one that fits.

    Other tools ignore these tensors, so the model must load without them too.
    """
    own = {name: entry for name, entry in entries.items() if name.startswith(DRAFTER)}
    family = family_of_type(model.config.get_text_config().model_type) if own else None
    if not (family and family.drafter) or model.get_output_embeddings() is None:
        return None
    numbers = {name.split(".")[2] for name in own if name.startswith(f"{DRAFTER}layers.")}
    holder, file = nn.Module(), next(iter(own.values())).file
    with torch.device("meta"):
        drafter = family.drafter(model.get_decoder(), min(len(numbers), _MOST_LAYERS) or 1)
    holder.mtp = drafter.to(model.dtype).train(model.training)
    checkpoint = Checkpoint(
        FLOAT, Folder(file.parent), file, file, {}, None, Settings(file, {}), own
    )
    try:
        match = Match(checkpoint, holder, dict.fromkeys(holder.state_dict(), model.dtype))
        match.check_complete(allow_extra_floats=True)
    except CheckpointError:
        return None
    drafter.register_load_state_dict_post_hook(_may_be_absent)
    model.mtp = drafter
    return match


def add_float_drafter(model: PreTrainedModel, files: Sequence[Path]) -> Match | None:
    """Likewise, from the files of a float checkpoint. `read_drafter` then fills it."""
    family = family_of_type(model.config.get_text_config().model_type)
    safetensors = [file for file in files if file.suffix == ".safetensors"]
    if not (family and family.drafter and safetensors):
        return None
    return add_drafter(model, Tensors([*map(OpenFile, safetensors)]).with_rest(()))


def read_drafter(model: PreTrainedModel, match: Match, device: torch.device) -> None:
    """Fills the drafter from a float checkpoint, of which transformers reads only the rest."""
    for slot in slots(model):
        if slot.key in match.sources:
            with torch.inference_mode(False):
                slot.holder[slot.attribute] = nn.Parameter(match.tensor(slot.key, device))


def _may_be_absent(drafter: nn.Module, keys: Any) -> None:
    """A state dict of the model without its drafter loads too. Pickles name this function."""
    own = [key for key in keys.missing_keys if f".{DRAFTER}" in f".{key}"]
    if all(
        any(key.endswith(DRAFTER + name) for key in own) for name, _ in drafter.named_parameters()
    ):
        keys.missing_keys[:] = [key for key in keys.missing_keys if key not in own]
