"""What people type for a model, a draft or an adapter.

    FOLDER    FILE.gguf    FOLDER:Q8_0
    USER/REPO    USER/REPO:Q8_0    USER/REPO/FILE.gguf    USER/REPO/SUBFOLDER    USER/REPO@REVISION
    any of the latter after hf.co/ or hf://, or the address of a page or a file on the Hub

What exists on disk always wins.
"""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from bitlathe._base.extras import require_transformers
from bitlathe._checkpoint.files import OpenFile
from bitlathe._checkpoint.location import Folder, Source
from bitlathe_core.errors import CheckpointError

_HOST = re.compile(r"(?i)hf://(models/)?|(https?://)?(www\.)?(hf|huggingface)\.co/")
_REVISION = r"refs/pr/\d+|[^/:]+"
_NAME = re.compile(
    rf"(?P<id>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>{_REVISION}))?(/(?P<path>[^:]*))?(:(?P<tag>.+))?"
)
_PAGE = re.compile(rf"(blob|resolve|raw|tree)/(?P<revision>{_REVISION})(/(?P<path>.*))?")
_STANDS_FOR_ITS_FOLDER = re.compile(r".*\.json|.*\.md|(adapter_)?model(-\d+-of-\d+)?\.safetensors")


class Found(NamedTuple):
    folder: Folder
    filename: str | None = None
    tag: str | None = None
    """The type of a GGUF file to choose, such as Q8_0."""


def find(source: Source, revision: str | None = None, filename: str | None = None) -> Found:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"the model must be a folder or a name on the Hub, got {source!r}")
    filename = None if filename is None else _inner_path(source, filename)
    found = _on_disk(source) or _on_hub(str(source), revision)
    if filename and (found.filename or found.tag):
        raise ValueError(f"{source} already names a file; leave out the filename {filename!r}")
    return found._replace(filename=filename) if filename else found


def locate(source: Source, revision: str | None = None) -> Folder:
    return find(source, revision).folder


def _inner_path(source: Source, filename: object) -> str:
    if not isinstance(filename, str):
        raise TypeError(f"filename must be a string, got {filename!r}")
    name = PurePosixPath(filename.replace("\\", "/"))
    if not name.name or name.is_absolute() or ".." in name.parts:
        raise ValueError(f"filename must name a file inside {source}, got {filename!r}")
    return str(name)


def _on_disk(source: Source) -> Found | None:
    """None if it could be on the Hub. Links stay unresolved: a cache's lead to bare blobs."""
    text, path = os.fspath(source), Path(source).expanduser()
    if path.is_dir() and text:
        return Found(Folder(path))
    folder, _, tag = text.rpartition(":")
    if not os.path.lexists(path):
        if folder and re.fullmatch(r"[\w.-]+", tag) and Path(folder).expanduser().is_dir():
            return _tagged(Folder(Path(folder).expanduser()), tag)
        if isinstance(source, str) and _could_be_on_hub(text):
            return None
    if not text or not (os.path.lexists(path) or path.suffix.lower() == ".gguf"):
        raise CheckpointError(f"the folder {path} does not exist")
    OpenFile(path).close()  # says what is wrong with a file that is missing or empty
    return Found(Folder(path.parent), path.name)


def _could_be_on_hub(text: str) -> bool:
    if _HOST.match(text) or "://" in text:
        return True
    first, *rest = text.split("/")
    is_file = text.lower().endswith(".gguf") and ":" not in text
    if (rest[1:] or is_file) and (not rest or Path(first).is_dir()):
        return False
    return bool(_NAME.fullmatch(text)) and "\\" not in text


def _on_hub(text: str, revision: str | None) -> Found:
    require_transformers()
    from huggingface_hub import constants

    from bitlathe._checkpoint.hub import Repository

    name = (
        _HOST.sub("", text, 1) if _HOST.match(text) else text.removeprefix(f"{constants.ENDPOINT}/")
    )
    is_address = name != text
    match = _NAME.fullmatch(re.split("[?#]", name)[0] if is_address else name)
    if not match or "://" in name:
        raise CheckpointError(
            f"{text} is not the address of a model on the Hugging Face Hub; download the file, and "
            "name that"
        )
    if match["tag"] and "/" not in match["id"]:
        raise CheckpointError(
            f"{text} is not a folder, nor USER/REPOSITORY:TYPE on the Hugging Face Hub; for a "
            "model of ollama's, name the file that `ollama show --modelfile` gives after FROM"
        )
    page = _PAGE.fullmatch(match["path"] or "") or match
    named, path = page["revision"] and unquote(page["revision"]), (page["path"] or "").strip("/")
    if revision and named and named not in (revision, "main"):
        raise ValueError(f"{text} names the revision {named}; leave out the revision {revision!r}")
    revision = revision or (None if named == "main" else named)
    path = path and _inner_path(text, unquote(path) if is_address else path)
    subfolder, _, file = path.rpartition("/")
    if file.lower().endswith(".gguf"):
        return Found(Repository(match["id"], revision), path)
    if _STANDS_FOR_ITS_FOLDER.fullmatch(file):
        return Found(Repository(match["id"], revision, subfolder))
    if file.endswith(".safetensors"):
        return Found(Repository(match["id"], revision, subfolder), file)
    return _tagged(Repository(match["id"], revision, path), match["tag"])


def _tagged(folder: Folder, tag: str | None) -> Found:
    if tag and tag.lower().endswith(".gguf"):
        return Found(folder, _inner_path(folder.name, tag))
    return Found(folder, None, None if tag == "latest" else tag)
