"""`bitlathe.save`."""

from __future__ import annotations

import copy
import json
import math
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe._base.arguments import check_model
from bitlathe._base.extras import is_pretrained
from bitlathe._checkpoint.companions import module_files, tokenizer_files
from bitlathe._checkpoint.description import describe
from bitlathe._checkpoint.files import CONFIG, EXPORT, GENERATION, README, write_json
from bitlathe._checkpoint.location import Folder, Source
from bitlathe._checkpoint.manifest import (
    description_in,
    fingerprint,
    our_files,
    saved_config,
    saved_description,
)
from bitlathe._checkpoint.names import locate
from bitlathe._checkpoint.staging import staging
from bitlathe._checkpoint.state import stored_piece, unique_state
from bitlathe._checkpoint.writing import write_shards
from bitlathe._families.rescaling import as_trained
from bitlathe._formats.opening import open_checkpoint
from bitlathe._models.exporting import check_target, plan_folder, write_gguf
from bitlathe._models.libraries import inner_transformer, is_diffusers
from bitlathe.nn._tensor import QuantizedTensor
from bitlathe_core.errors import CheckpointError

_README = """\
# A quantized {name}

bitlathe wrote this folder, and is needed to open it: `pip install "bitlathe[models]"`.

```python
import bitlathe

model = {call}
```
"""
_COMMANDS = {"mlx": "mlx_lm.chat --model FOLDER", "compressed-tensors": "vllm serve FOLDER"}
_EXPORT_README = """\
# A quantized {name}

bitlathe wrote this folder in the {format} format, and is not needed to run it:

    {command}
"""


def save(
    model: nn.Module,
    path: Source,
    *,
    tokenizer: Any = None,
    max_shard_bytes: int = 10**9,
    format: str | None = None,
) -> None:
    """Writes a model as a folder of safetensors files and a config.json, for `bitlathe.load`.

    With `format` it writes another tool's instead: "gguf", which is one file, "mlx" or
    "compressed-tensors". That holds the same weights exactly, or the model is refused before
    anything is written; `quantize(format=...)` makes weights that fit.

    A transformers model gets `tokenizer` (or a processor) with it, by default the one that it came
    with. If the save fails or is interrupted, the path keeps what it had. Files in the way that
    bitlathe did not write are moved to a subfolder, with a warning.
    """
    check_model("save", model)
    if not isinstance(max_shard_bytes, int) or max_shard_bytes < 1:
        raise ValueError(f"save: max_shard_bytes must be 1 or more, got {max_shard_bytes!r}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"save: tokenizer must have save_pretrained, got {tokenizer!r}")
    if path == "":
        raise NotADirectoryError("save: '' is not a folder; name a folder to write")
    target = Path(path).expanduser()
    check_target("save", target, format)
    if format is None and target.suffix.lower() == ".gguf":
        warnings.warn(
            f"{target} will be a folder in bitlathe's own format; for a GGUF file, pass "
            "format='gguf'",
            stacklevel=2,
        )
    model = getattr(model, "_orig_mod", model)  # as wrapped by torch.compile
    if format is not None and all(tensor.is_meta for tensor in model.parameters()):
        unique_state(model)  # writers would plan a model with no values, and this refuses it
    if format == "gguf":
        write_gguf(model, target, tokenizer)
    else:
        write_model(model, target, tokenizer, max_shard_bytes, format, keep_tokenizer=True)


def write_model(
    model: Any,
    path: Path,
    tokenizer: Any,
    max_shard_bytes: int,
    format: str | None,
    *,
    keep_tokenizer: bool,
) -> None:
    """Writes a folder. `keep_tokenizer` spares one that the user put there for this model."""
    outer, inner = model, inner_transformer(model)
    # Its library would load any other module as floats.
    others = (p for module in list(model.children())[1:] for p in module.parameters())
    if inner and not any(isinstance(p, QuantizedTensor) for p in others):
        model = inner[1]
    with as_trained(model):
        if format is None:
            state, tied = unique_state(model)
            pieces = [stored_piece(name, tensor) for name, tensor in state.items()]
        else:
            config, pieces = plan_folder(model, format)
    extras = {} if tokenizer is None else {"tokenizer_given": True}
    with staging(path, lambda new: _loses_part_of_source(model, path, new)) as new:
        if format is None:
            _write_config(model, state, {"tied": tied} | extras, new)
        else:
            write_json(new / CONFIG, config | {EXPORT: {"format": format} | extras})
        if is_pretrained(model) and model.can_generate():
            model.generation_config.to_json_file(new / GENERATION)
        with torch.device("cpu"):
            write_shards(pieces, new, max_shard_bytes, "mlx" if format == "mlx" else "pt")
        if outer is not model:
            with tempfile.TemporaryDirectory(dir=new) as whole:
                outer.save(whole, create_model_card=False)
                _copy_companions(model, whole, new, tokenizer is None)
        elif is_pretrained(model) and model.name_or_path:
            _copy_companions(model, str(model.name_or_path), new, tokenizer is None)
        if tokenizer is not None:
            _write_tokenizer(tokenizer, new)
        elif keep_tokenizer and outer is model:
            _spare_users_tokenizer(path, new)
        (new / README).write_text(_readme(model, format), "utf-8")


def _loses_part_of_source(model: Any, folder: Path, new: Path) -> bool:
    """Whether the model would replace its own source with less, such as no vision tower."""
    origin = Path(getattr(model, "name_or_path", None) or new)
    if not (origin.is_dir() and origin.samefile(folder) and saved_description(folder)):
        return False
    try:
        return _count_values(new) < _count_values(folder)
    except CheckpointError:  # nothing shows that the old one can be spared
        return True


def _count_values(folder: Path) -> int:
    with closing(open_checkpoint(folder, None, None)) as checkpoint:
        return sum(math.prod(entry.shape) for entry in checkpoint.entries.values())


def _readme(model: Any, format: str | None) -> str:
    name = type(model).__name__
    if format is not None:
        return _EXPORT_README.format(name=name, format=format, command=_COMMANDS[format])
    is_built = is_pretrained(model) or is_diffusers(model)
    call = "bitlathe.load(FOLDER)" if is_built else "bitlathe.load(FOLDER, into=module)"
    return _README.format(name=name, call=call)


def _write_config(
    model: Any, state: Mapping[str, Tensor], extras: dict[str, Any], folder: Path
) -> None:
    if not is_pretrained(model):
        content = json.loads(model.to_json_string()) if is_diffusers(model) else {}
        content.pop("_name_or_path", None)  # people publish these folders
        write_json(
            folder / CONFIG, content | {"quantization_config": describe(state, None) | extras}
        )
        return
    from bitlathe.transformers._marks import asked_settings

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    asked = asked_settings(model)
    usual = (asked["bits"], asked["group_size"]) if asked else None
    config.quantization_config = asked | describe(state, usual) | extras
    config.save_pretrained(folder)


def _write_tokenizer(tokenizer: Any, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as written:  # tokenizers takes only UTF-8 paths
        tokenizer.save_pretrained(written)
        for path in Path(written).iterdir():
            shutil.move(path, folder / path.name, shutil.copyfile)


def _copy_companions(model: Any, origin: str, folder: Path, with_tokenizer: bool) -> None:
    """Copies what came with the model from its folder, its GGUF file or its name on the Hub."""
    try:
        if Path(origin).is_file():
            from bitlathe._formats.gguf.tokenizer import read_tokenizer

            if with_tokenizer:
                _write_tokenizer(read_tokenizer(Path(origin)), folder)
            return
        source = locate(origin)
        names = tokenizer_files(source) if with_tokenizer else []
        # Modules that pool an encoder's outputs do not belong to a classifier built on it.
        architectures = saved_config(source.path).get("architectures")
        if model.base_model is model or architectures == [type(model).__name__]:
            names += module_files(source)
    except CheckpointError as error:
        if with_tokenizer:
            message = f"saving with no tokenizer; pass tokenizer= to add one: {error}"
            warnings.warn(message, stacklevel=4)
        return
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source.path / name, folder / name)


def _spare_users_tokenizer(folder: Path, new: Path) -> None:
    """A tokenizer that was not asked for does not replace one that the user gave this model."""
    own, copied = tokenizer_files(Folder(folder)), tokenizer_files(Folder(new))
    is_given = saved_description(folder).get("tokenizer_given")
    ours = our_files(folder, with_weights=False)
    is_users = is_given or not {name.partition("/")[0] for name in own} <= ours
    if not (is_users and {"tokenizer.json", "tokenizer_config.json"} & set(own)):
        return
    before, after = saved_config(folder), saved_config(new)
    keys = ("model_type", "vocab_size") if "model_type" in before else ()
    if any(before.get(key) != after.get(key) for key in keys):  # it is another model's
        return
    if own == copied and all(fingerprint(folder / n) == fingerprint(new / n) for n in own):
        return
    if copied:
        warnings.warn(
            f"keeping the tokenizer in {folder}, which differs from the one that the model came "
            "with; pass tokenizer= to replace it",
            stacklevel=4,
        )
    for name in copied:
        (new / name).unlink()
    for name in own:
        (new / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, new / name)
    description_in(after)["tokenizer_given"] = True
    write_json(new / CONFIG, after)
