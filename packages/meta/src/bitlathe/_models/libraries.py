"""What diffusers' and sentence-transformers' models need, to be saved and loaded as themselves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from bitlathe._base.extras import is_pretrained
from bitlathe._checkpoint.companions import MODULES, module_folders
from bitlathe._checkpoint.files import WEIGHTS
from bitlathe._conversion.entry import Checkpoint
from bitlathe._formats.tensors import Tensors
from bitlathe_core import require_package
from bitlathe_core.errors import CheckpointError


def is_diffusers(module: nn.Module) -> bool:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(module, library.ModelMixin)


def diffusers_class(path: Path, name: object) -> Any:
    require_package("diffusers", ">=0.30", module="diffusers", fix="pip install diffusers")
    import diffusers

    kind = getattr(diffusers, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise CheckpointError(
            f"{path} names the class {name!r}, which diffusers {diffusers.__version__} does not "
            "have; upgrade it, or build the model yourself and pass it as into="
        )
    return kind


class _WeightsOnMeta(TorchFunctionMode):
    """Layers make their weights with `torch.empty`. Buffers, which no file holds, are computed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def diffusers_skeleton(kind: Any, config: dict[str, Any], dtype: torch.dtype | None) -> Any:
    with torch.device("cpu"), _WeightsOnMeta(), torch.inference_mode(False):
        model = kind.from_config(config)
    wide = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, tensor in model.state_dict(keep_vars=True).items() if dtype else ():
        if tensor.is_floating_point() and wide.isdisjoint(name.split(".")):
            tensor.data = tensor.data.to(dtype)
    return model.eval()


def refuse_save_pretrained(*args: object, **kwargs: object) -> NoReturn:
    """Pickles name this function, so it keeps its name and its module."""
    raise ValueError(
        "save_pretrained: diffusers could not load this quantized model again; use "
        "bitlathe.save(model, folder) and bitlathe.load(folder)"
    )


def inner_transformer(model: nn.Module) -> tuple[str, Any] | None:
    """The name and value of the transformers model that starts a sentence-transformers model."""
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "sentence_transformers" not in packages or not isinstance(model, nn.Sequential):
        return None
    inner = [(n, m) for n, m in model.named_modules() if n.count(".") == 1 and is_pretrained(m)]
    return inner[0] if len(inner) == 1 and inner[0][1] in model[0].children() else None


def with_modules(checkpoint: Checkpoint, model: nn.Module) -> Checkpoint:
    """For a sentence-transformers model, the tensors of all its modules under its own names."""
    if (inner := inner_transformer(model)) is None or not checkpoint.folder.fetch([MODULES]):
        return checkpoint
    folder = checkpoint.folder
    entries = {f"{inner[0]}.{name}": entry for name, entry in checkpoint.entries.items()}
    for module, subfolder in module_folders(folder).items():
        for name in folder.fetch([f"{subfolder}/{WEIGHTS}"]):
            found = Tensors([folder.open(name)]).with_rest(())
            entries |= {f"{module}.{key}": entry for key, entry in found.items()}
    return replace(checkpoint, entries=entries)
