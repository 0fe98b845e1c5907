"""`bitlathe.load`: open a checkpoint, build the skeleton of its model, and fill it."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe._base.arguments import check_flag, check_float_dtype, check_model
from bitlathe._base.devices import usable_device
from bitlathe._base.extras import is_pretrained
from bitlathe._base.progress import track
from bitlathe._checkpoint.location import Source
from bitlathe._conversion.entry import FLOAT, Checkpoint
from bitlathe._formats.matching import Match
from bitlathe._formats.opening import open_checkpoint
from bitlathe._models.libraries import with_modules
from bitlathe._models.quantizing import mark_quantized
from bitlathe._models.skeleton import complete_pretrained, skeleton
from bitlathe.nn._slots import replacing, slots
from bitlathe_core.errors import CheckpointError


def load(
    source: Source,
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    filename: str | None = None,
    into: nn.Module | None = None,
    exact: bool = False,
) -> Any:
    """Loads a quantized model from a folder, a file or the Hub, a tensor at a time.

    It reads our format, GGUF, GPTQ, AWQ, compressed-tensors, MLX, bitsandbytes, FP8 and FP4.
    `filename` picks one model where a folder or repository has several.

    It builds the transformers or diffusers class that the config names, or fills `into`: any module
    of the saved one's structure, float or quantized, on any device or on meta. `dtype` is that of
    the activations and float tensors, by default as saved, and bfloat16 for a quantized GGUF on a
    GPU. No pickle or remote code is ever run.
    """
    device = check_arguments("load", device, dtype, into, exact)
    opened = open_checkpoint(source, revision, filename)
    return fill("load", opened, into, device, dtype, exact)[0]


@torch.inference_mode(False)  # the model outlives the mode
def fill(
    operation: str,
    checkpoint: Checkpoint,
    into: nn.Module | None,
    device: torch.device,
    dtype: torch.dtype | None,
    exact: bool,
    *,
    weights_on_meta: bool = False,
) -> tuple[Any, Match]:
    """Checks every name and shape before it reads, and reads all before it changes `into`."""
    if checkpoint.format == FLOAT:
        raise CheckpointError(
            f"{checkpoint.config_file} has no quantization_config, so this model is not quantized; "
            "run `bitlathe quantize` on it, or pass a bitlathe.BitlatheConfig to from_pretrained"
        )
    if into is None:
        dtype = dtype or _default_dtype(checkpoint, device, exact)
    model = skeleton(checkpoint, dtype) if into is None else into
    dtypes = {}
    if dtype or not checkpoint.is_ours:  # a skeleton keeps some layers in float32
        forced, state = None if into is None else dtype, model.state_dict(keep_vars=True)
        dtypes = {key: forced or tensor.dtype for key, tensor in state.items()}
    match = Match(with_modules(checkpoint, model), model, dtypes)
    if extra := match.check_complete(allow_extra_floats=checkpoint.is_ours and into is None):
        warnings.warn(
            f"{checkpoint.location}: a {type(model).__name__} has no place for {len(extra)} of the "
            f"tensors, such as {extra[0]}; to keep them, build the model and pass it as into=",
            stacklevel=4,
        )
    if into is None and is_pretrained(model):
        complete_pretrained(model, match)
    places = {slot.key: slot for slot in slots(model, buffers=True)}
    for key, slot in places.items():
        if key not in match.sources and slot.tensor.is_meta and device.type != "meta":
            raise ValueError(
                f"{operation}: {key} is on the meta device and is not part of the checkpoint; make "
                "it on a real device before loading"
            )
    values: dict[str, Tensor] = {}
    # The largest come first, so that their scratch memory does not add to the peak.
    names = sorted(dict.fromkeys(match.sources.values()), key=lambda n: -match.state[n].numel())
    for name in track("Loading", names):
        if header := match.headers.get(name):
            weight = header.on_meta() if weights_on_meta else match.weight(name, device)
            values[name] = header.wrap(weight, dtypes.get(name), exact)._as_parameter()
        else:
            values[name] = _like(match.state[name], match.tensor(name, device))
    match.warn_of_costs()
    loaded = {key: values[name] for key, name in match.sources.items()}
    changes = [
        (slot, loaded.pop(key) if key in loaded else _like(slot.tensor, slot.tensor.to(device)))
        for key, slot in places.items()
    ]
    with replacing(changes) as undo:
        if loaded:  # what modules save through `get_extra_state` or a hook
            model.load_state_dict(loaded, strict=False, assign=True)
        stored = {**checkpoint.settings.values, "exact": exact} if checkpoint.is_ours else None
        mark_quantized(model, stored, undo)
    return model, match


def _default_dtype(checkpoint: Checkpoint, device: torch.device, exact: bool) -> torch.dtype | None:
    """A quantized GGUF does not say what it was computed in, and on a GPU float32 is slow."""
    is_unsaid = checkpoint.format == "gguf" and checkpoint.config["dtype"] == torch.float32
    return (
        torch.bfloat16 if is_unsaid and not exact and device.type not in ("cpu", "meta") else None
    )


def _like(old: Tensor, values: Tensor) -> Tensor:
    if values is old or not isinstance(old, nn.Parameter):
        return values
    return nn.Parameter(values, old.requires_grad)


def check_arguments(
    operation: str, device: torch.device | str | int, dtype: Any, into: Any, exact: bool
) -> torch.device:
    if dtype is not None:
        check_float_dtype(operation, "dtype", dtype)
    if into is not None:
        check_model(operation, into, "into")
    check_flag(operation, "exact", exact)
    return usable_device(operation, device)
