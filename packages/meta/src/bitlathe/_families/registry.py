"""Finding a model's family."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from bitlathe._conversion.gguf.ollama import Blob
from bitlathe._conversion.settings import Settings
from bitlathe._families import (
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
    step3p5,
)
from bitlathe._families.family import Family, Gguf
from bitlathe._families.transformer import Transformer

FAMILIES = (
    *(llama.LLAMA, mistral.MISTRAL, mixtral.MIXTRAL, ministral3.MINISTRAL3),
    *(smollm3.SMOLLM3, granite.GRANITE, phi3.PHI3),
    *(qwen2.QWEN2, qwen2_moe.QWEN2_MOE, qwen2.QWEN2_VL, qwen2.QWEN2_5_VL),
    *(qwen3.QWEN3, qwen3_moe.QWEN3_MOE, qwen3.QWEN3_VL, qwen3_moe.QWEN3_VL_MOE),
    *(qwen3_5.QWEN3_NEXT, qwen3_5.QWEN3_5, qwen3_5.QWEN3_5_MOE),
    *(gemma2.GEMMA2, gemma3.GEMMA3, gemma4.GEMMA4, gemma4.GEMMA4_UNIFIED),
    *(gpt_oss.GPT_OSS, lfm2.LFM2, lfm2.LFM2_MOE, gpt2.GPT2, step3p5.STEP3P5),
)
"""Of those that share an architecture in GGUF, the plainest comes first."""

_BY_TYPE = {family.model_type: family for family in FAMILIES}
_BY_BACKBONE = {family.backbone: family for family in FAMILIES}
_BY_ARCHITECTURE: dict[str, list[tuple[Family, Gguf]]] = {}
for _family in FAMILIES:
    if _gguf := _family.gguf:
        for _name in (_gguf.architecture, *_gguf.aliases):
            _BY_ARCHITECTURE.setdefault(_name, []).append((_family, _gguf))


def family_of_type(model_type: object) -> Family | None:
    """By the `model_type` of a language model's config, or of one that holds such a config."""
    return _BY_TYPE.get(str(model_type)) or _BY_TYPE.get(f"{model_type}_text")


def family_of_class(kind: type) -> Family | None:
    """By its backbone's exact class. A subclass or a copy may compute something else."""
    return _BY_BACKBONE.get(class_path(kind))


def step_of(kind: type) -> type[Transformer] | None:
    """What describes the native step of a backbone's exact class."""
    family = family_of_class(kind)
    return family.step if family else None


def has_native_step(kind: type, config: Any) -> bool:
    """Whether a language model of this class and config can expect one."""
    text = config.get_text_config() if hasattr(config, "get_text_config") else None
    if not (text and (family := family_of_type(text.model_type)) and family.step):
        return False
    return not {kind.__name__, class_path(kind)}.isdisjoint((family.causal_lm, *family.wrappers))


def class_path(kind: type) -> str:
    """ "FOLDER.CLASS" for one of transformers' own classes of models, and otherwise empty."""
    package, _, folder = kind.__module__.rpartition(".modeling_")
    return f"{folder}.{kind.__qualname__}" if package == f"transformers.models.{folder}" else ""


def family_of_gguf(metadata: Settings) -> tuple[Family, Gguf, Settings]:
    """With its description of such files, and the keys under the file's architecture."""
    architecture = metadata.word("general.architecture", among=_BY_ARCHITECTURE)
    keys = replace(metadata, prefix=f"{architecture}.")
    readers = _BY_ARCHITECTURE[architecture]
    special = [it for it in readers if it[1].recognizes and it[1].recognizes(keys)]
    return *(special[-1] if special else readers[0]), keys


def adapt_blob(blob: Blob) -> None:
    """Gives a file of ollama's the keys and names of llama.cpp's. Any other stays as it is."""
    for _, gguf in _BY_ARCHITECTURE.get(blob.architecture, ()):
        gguf.ollama(blob)
