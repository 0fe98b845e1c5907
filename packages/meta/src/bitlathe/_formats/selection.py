"""Which files of a folder or a Hub repository hold its model. None of them is downloaded here."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from bitlathe._checkpoint.files import INDEX, MAX_INDEX_BYTES, WEIGHTS, read_object
from bitlathe._checkpoint.location import Folder
from bitlathe_core.errors import CheckpointError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_FLOATS = (
    *(WEIGHTS, "diffusion_pytorch_model.safetensors"),
    *("pytorch_model.bin", "diffusion_pytorch_model.bin"),
)
_MAY_BE_NO_MODEL = re.compile(r"(?i)mmproj|imatrix|mtp|eagle|dflash|assistant|lora|adapter")
_USUAL_TYPE = "Q4_K_M"
"""What ollama and llama.cpp choose from a repository."""


class SeveralModelsError(CheckpointError):
    pass


def safetensors_in(folder: Folder) -> list[str]:
    return [name for name in folder.files if name.endswith(".safetensors") and "/" not in name]


def ggufs_in(folder: Folder) -> list[str]:
    return [name for name in folder.files if name.lower().endswith(".gguf")]


def gguf_models(folder: Folder, names: Iterable[str]) -> list[list[str]]:
    """The files of each model, without projectors, importance matrices, adapters and drafters.

    A header tells. On the Hub each would take a request, so there only doubtful names are checked.
    """
    from bitlathe._formats.gguf.metadata import is_model

    def holds_a_model(name: str) -> bool:
        is_doubtful = _MAY_BE_NO_MODEL.search(name.rpartition("/")[2])
        try:
            return not (is_doubtful or folder.on_disk([name])) or is_model(folder.open(name))
        except CheckpointError:  # opening it will say what is wrong
            return not is_doubtful

    models = _whole(folder, names)
    return [it for it in models if holds_a_model(it[0])] if models[1:] else models


def choose_gguf(folder: Folder, tag: str | None) -> str:
    """The first file of the one model that has this type in its name, or of the only one."""
    names = ggufs_in(folder)
    for wanted in [tag] if tag else [_USUAL_TYPE] if folder.revision else []:
        if models := gguf_models(folder, _of_type(names, wanted)):
            # Unsloth's mix of a type stands beside the type itself.
            plain = [it for it in models if not _of_type(it, f"UD-{wanted}")]
            return _only(folder, plain or models)[0]
    models = gguf_models(folder, names)
    if tag or not models:
        raise CheckpointError(
            f"{folder.name} has no GGUF file of {f'the type {tag}' if tag else 'a model'}; it has "
            f"{', '.join([it[0] for it in models] or names) or 'none'}"
        )
    return _only(folder, models)[0]


def weight_names(folder: Folder, filename: str | None, *, trust_index: bool = False) -> list[str]:
    """The file that a user named, with any other parts of it, or else the folder's safetensors."""
    if filename is None:
        return _safetensors_model(folder, trust_index)
    if not folder.present([filename]):
        models = sorted({_parts_of(name)[0] for name in ggufs_in(folder) + safetensors_in(folder)})
        raise CheckpointError(
            f"{folder.name} has no file {filename}; it has {', '.join(models) or 'no model'}"
        )
    return _parts_of(filename)


def float_names(folder: Folder, config: Mapping[str, object]) -> list[str]:
    """The files that transformers or diffusers would read of a float model."""
    own = config.get("transformers_weights")
    is_named = isinstance(own, str) and re.fullmatch(r"\w[\w.-]*", own)
    for name in [str(own).removesuffix(".index.json")] if is_named else _FLOATS:
        if folder.present([name]):
            return [name]
        if folder.fetch([index := f"{name}.index.json"]):
            return _indexed(folder.path / index)
    return [WEIGHTS]


def _of_type(names: Iterable[str], tag: str) -> list[str]:
    return [name for name in names if re.search(rf"(?i)(^|[-._/]){re.escape(tag)}[-./]", name)]


def _whole(folder: Folder, names: Iterable[str]) -> list[list[str]]:
    """The sets of files that the names belong to. Those that lack a part count only if all do."""
    models, present = {tuple(_parts_of(name)) for name in names}, set(folder.files)
    return sorted(map(list, [parts for parts in models if present.issuperset(parts)] or models))


def _only(folder: Folder, models: list[list[str]]) -> list[str]:
    if len(models) > 1:
        listed = ", ".join(parts[0] for parts in models)
        raise SeveralModelsError(
            f"{folder.name} holds several models; name one, as in {folder.name}/{models[0][0]}, "
            f"of these: {listed}"
        )
    return folder.present(models[0]) or models[0]


def _safetensors_model(folder: Folder, trust_index: bool) -> list[str]:
    """Another tool's index counts only if its shards exist: many are the float model's."""
    if folder.present([WEIGHTS]):
        return [WEIGHTS]
    indexed = _indexed(folder.path / INDEX) if folder.fetch([INDEX]) else [WEIGHTS]
    if folder.present(indexed) == indexed or trust_index:
        return indexed
    if names := safetensors_in(folder):
        models = _whole(folder, [name for name in names if name.startswith("model")] or names)
        return _parts_of(_only(folder, models)[0])
    if pickles := [name for name in folder.files if name.endswith(_PICKLES)]:
        raise CheckpointError(
            f"{folder.path / pickles[0]} is a pickle, which could run code, and bitlathe never "
            "opens one; convert it to safetensors"
        )
    return indexed


def _indexed(index: Path) -> list[str]:
    files = read_object(index, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise CheckpointError(f"{index} has no weight_map")
    for tensor, name in files.items():
        if not isinstance(name, str) or re.search(r"[/\\\0]|^\.*$", name):
            raise CheckpointError(
                f"{index} puts {tensor} in {name!r}, which is no file of that folder"
            )
    return sorted(set(files.values()))


def _parts_of(name: str) -> list[str]:
    """All the files of the set that NAME-00001-of-00003.EXT belongs to, or the one file."""
    match = _PART.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
