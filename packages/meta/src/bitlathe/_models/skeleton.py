"""The model that a checkpoint's config describes, with no weights in it yet.

Its class is one of transformers' or diffusers' own: no remote code runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bitlathe._base.extras import require_transformers
from bitlathe._checkpoint.files import GENERATION
from bitlathe._conversion.entry import Checkpoint
from bitlathe._formats.additions import add_drafter, add_scaled_activations
from bitlathe._formats.matching import Match
from bitlathe._models import libraries
from bitlathe.nn._slots import slots
from bitlathe.nn._tensor import DTYPES
from bitlathe_core.errors import CheckpointError

MAX_COMPUTED_BYTES = 2 << 30
"""Of the buffers whose size only the config gives, such as masks and tables of positions."""


def model_class(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The class and its config."""
    path, content = checkpoint.config_file, dict(checkpoint.config)
    if "_class_name" in content:
        return libraries.diffusers_class(path, content["_class_name"]), content
    if not content.keys() & {"architectures", "model_type"}:
        raise CheckpointError(
            f"{path} names no model class, as it was saved from a plain module; build that module "
            "and pass it as into="
        )
    require_transformers()
    import transformers

    from bitlathe._base.transformers_internals import parse_config

    names = content.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CheckpointError(
            f"{path} names the class {name!r}, which transformers {transformers.__version__} does "
            "not have; upgrade it, or build the model yourself, as bitlathe runs no remote code"
        )
    content.pop("model_type", None)  # the class knows its own
    with _blaming_config(checkpoint, kind):
        return kind, parse_config(kind, content)


def skeleton(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Any:
    kind, config = model_class(checkpoint)
    if isinstance(config, dict):
        with _blaming_config(checkpoint, kind):
            return libraries.diffusers_skeleton(kind, config, dtype)
    from transformers import GenerationConfig

    from bitlathe._base.transformers_internals import build_on_meta

    config.name_or_path = str(checkpoint.origin)
    dtype = dtype or (config.dtype if config.dtype in DTYPES else torch.float32)
    with _blaming_config(checkpoint, kind):
        model = build_on_meta(kind, config, dtype)
    add_drafter(model, checkpoint.entries)
    add_scaled_activations(model, checkpoint.entries)
    saved = model.state_dict(keep_vars=True)
    size = sum(buffer.nbytes for name, buffer in model.named_buffers() if name not in saved)
    if size > MAX_COMPUTED_BYTES:
        raise CheckpointError(
            f"{checkpoint.config_file} asks for {size:,} bytes of masks and positions, over the "
            f"limit of {MAX_COMPUTED_BYTES:,}"
        )
    if checkpoint.generation is not None and model.can_generate():
        try:
            model.generation_config = GenerationConfig.from_dict(dict(checkpoint.generation))
        except Exception as error:  # its checks raise errors of every kind
            path = checkpoint.config_file.with_name(GENERATION)
            raise CheckpointError(f"{path} is not a valid generation config: {error}") from error
    return model.eval()


def complete_pretrained(model: Any, match: Match) -> None:
    """Computes the tensors that no checkpoint holds, and drops the ties that this one breaks."""
    from bitlathe._base.transformers_internals import BUILDING, set_initialized

    set_initialized(match.state[key] for key in match.sources)
    with BUILDING, _blaming_config(match.checkpoint, type(model)):
        for slot in slots(model, buffers=True):
            if slot.key not in match.sources:
                zeros = torch.zeros_like(old := slot.tensor, device="cpu")
                is_buffer = slot.holder is slot.module._buffers
                slot.holder[slot.attribute] = zeros if is_buffer else type(old)(zeros, False)
        with torch.device("cpu"):
            model.initialize_weights()
    for name, source in list(model.all_tied_weights_keys.items()):
        if match.sources.get(name) != match.sources.get(source):
            del model.all_tied_weights_keys[name]
            if not match.checkpoint.is_ours:  # ours has the config that the model had
                config = model.config
                config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


@contextmanager
def _blaming_config(checkpoint: Checkpoint, kind: type) -> Iterator[None]:
    """A model divides by, and looks up, whatever its config holds."""
    try:
        yield
    except Exception as error:
        culprits = (0,) if isinstance(error, ZeroDivisionError) else error.args
        suspects = [
            f"; check {key}={value!r}"
            for key, value in _settings(checkpoint.config)
            if type(value) in (int, str) and value in culprits and not key.endswith("_id")
        ]
        raise CheckpointError(
            f"{checkpoint.config_file} does not describe a {kind.__name__} "
            f"({type(error).__name__}: {' '.join(str(error).split())}){''.join(suspects[:4])}"
        ) from error


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _settings(value) if isinstance(value, dict) else [(key, value)]
