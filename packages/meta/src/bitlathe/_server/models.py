"""The kinds of model that are served: one that generates, embedders and rerankers."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bitlathe._chat.prompts import Prompter
from bitlathe._chat.text_engine import TextEngine
from bitlathe._checkpoint.location import Folder
from bitlathe._models.sources import ModelSource
from bitlathe._server.pooling import Pooling, read_pooling

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SETTINGS = "config_sentence_transformers.json"


@dataclass
class LanguageModel:
    name: str
    engine: TextEngine

    @property
    def context(self) -> int:
        return self.engine.planner.prompter.context


@dataclass
class Encoder:
    name: str
    prompter: Prompter
    model: PreTrainedModel
    context: int
    """The most tokens of one input."""
    lock: threading.Lock = field(default_factory=threading.Lock, kw_only=True)


@dataclass
class Embedder(Encoder):
    pooling: Pooling


@dataclass
class Reranker(Encoder):
    has_sigmoid: bool


Served = LanguageModel | Embedder | Reranker


def generates(source: ModelSource) -> bool:
    """Whether it is to be served as a language model. One that takes no text is refused."""
    kind = source.kind
    is_classifier = kind.__name__.endswith("Classification")
    if kind.main_input_name != "input_ids" or (is_classifier and not _ranks(source)):
        raise ValueError(
            f"serve: {source.name} is a {kind.__name__}; name a language model, a model that "
            "embeds text, or a cross-encoder with one label"
        )
    return source.is_language_model


def open_encoder(
    source: ModelSource, context: int | None, load: Callable[[], PreTrainedModel]
) -> Callable[[], Served]:
    """Checks its small files, and returns what loads the rest."""
    tokenizer, folder = source.tokenizer(), source.checkpoint.folder
    prompter = Prompter(tokenizer, source.config, context)
    pooling = None if _ranks(source) else read_pooling(folder)
    has_sigmoid = pooling is None and _has_sigmoid(source, folder)
    longest = min((pooling and pooling.longest) or tokenizer.model_max_length, prompter.context)

    def loaded() -> Served:
        model = load()
        shared = source.name, prompter, model, min(longest, _positions(model) or longest)
        return Reranker(*shared, has_sigmoid) if pooling is None else Embedder(*shared, pooling)

    return loaded


def _ranks(source: ModelSource) -> bool:
    is_classifier = source.kind.__name__.endswith("ForSequenceClassification")
    return bool(is_classifier and source.config.num_labels == 1)


def _has_sigmoid(source: ModelSource, folder: Folder) -> bool:
    """Each release of sentence-transformers has named the activation in another place."""
    places = [getattr(source.config, "sentence_transformers", None) or {}]
    if folder.fetch([_SETTINGS]):
        places.insert(0, json.loads((folder.path / _SETTINGS).read_bytes()))
    names = [place.get("activation_fn") for place in places]
    names.append(getattr(source.config, "sbert_ce_default_activation_function", None))
    name = str(next(filter(None, names), "Sigmoid")).rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise ValueError(f"serve: {source.name} ends in a {name}, which is not supported")
    return name == "Sigmoid"


def _positions(model: PreTrainedModel) -> int | None:
    """RoBERTa and its kin count positions from past the padding's, so fewer of them are usable."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return None if padding is None else int(model.config.max_position_embeddings - padding - 1)
