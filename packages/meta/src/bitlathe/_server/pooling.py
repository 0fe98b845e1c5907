"""How an embedding model's folder says to pool, in the files of sentence-transformers."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from bitlathe._chat.embedding import POOLINGS, Step
from bitlathe._checkpoint.location import Folder
from bitlathe_core.errors import CheckpointError

MODULES = "modules.json"
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "GELU": nn.GELU, "ReLU": nn.ReLU}


@dataclass
class Pooling:
    steps: list[Step] = field(default_factory=list)
    longest: int | None = None
    """The most tokens of a text, if the folder says."""
    is_lowercase: bool = False


def read_pooling(folder: Folder) -> Pooling:
    """With no list of modules it is the mean, as in sentence-transformers."""
    if not folder.fetch([MODULES]):
        return Pooling([POOLINGS["mean"]])
    try:
        settings = _json(folder, "sentence_bert_config.json", {})
        longest = int(settings.get("max_seq_length") or 0) or None
        modules = [(each["type"].split(".")[-1], each["path"]) for each in _json(folder, MODULES)]
        if [kind for kind, _ in modules[:2]] != ["Transformer", "Pooling"]:
            raise ValueError("they do not begin with a Transformer and a Pooling")
        steps = [_step(folder, kind, path) for kind, path in modules[1:]]
        return Pooling(steps, longest, bool(settings.get("do_lower_case")))
    except (ValueError, LookupError, TypeError, AttributeError, OSError, SafetensorError) as error:
        raise CheckpointError(
            f"the modules in {MODULES} of {folder.name} cannot be served: {error!r}"
        ) from error


def _step(folder: Folder, kind: str, path: str) -> Step:
    if kind == "Normalize":
        return partial(nn.functional.normalize, dim=0)
    if kind not in ("Pooling", "Dense") or "/" in path or "\\" in path or path.startswith("."):
        raise ValueError(f"a {kind} in {path!r} is not supported")
    config = _json(folder, f"{path}/config.json")
    if kind == "Pooling":
        modes = config.get("pooling_mode") or _switched_on(config)
        poolings = [POOLINGS[mode] for mode in ([modes] if isinstance(modes, str) else modes)]
        return lambda states: torch.cat([pooling(states) for pooling in poolings])
    if config.get("use_residual"):
        raise ValueError("a Dense with a residual is not supported")
    folder.fetch([f"{path}/model.safetensors"])
    stored = load_file(folder.path / path / "model.safetensors")
    weight = stored["linear.weight"].to(torch.float32, copy=True)
    bias = stored.get("linear.bias", torch.zeros(len(weight))).to(torch.float32, copy=True)
    activation = _ACTIVATIONS[config.get("activation_function", "Tanh").split(".")[-1]]()

    def dense(vector: Tensor) -> Tensor:
        result: Tensor = activation(weight @ vector + bias)
        return result

    return dense


def _switched_on(config: dict[str, Any]) -> list[str]:
    """Older files have a switch for each mode, such as `pooling_mode_cls_token`."""
    on = [key.removeprefix("pooling_mode_") for key in config if config[key]]
    spellings = {mode: {mode, f"{mode}_token", f"{mode}_tokens"} for mode in POOLINGS}
    return [mode for mode in POOLINGS if spellings[mode].intersection(on)] or ["mean"]


def _json(folder: Folder, name: str, default: Any = None) -> Any:
    if not folder.fetch([name]) and default is not None:
        return default
    return json.loads((folder.path / name).read_bytes())
