"""Which routes a model answers: those of a language model, or that of an embedding model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bitlathe._chat.engine import Engine
from bitlathe._chat.prompts import Prompter
from bitlathe._checkpoint.location import locate
from bitlathe._models.sources import ModelSource
from bitlathe._server.app import Handler
from bitlathe._server.completions import Completions
from bitlathe._server.embeddings import Embeddings
from bitlathe._server.pooling import MODULES, read_pooling
from bitlathe._server.worker import Worker


def open_routes(
    source: ModelSource, load: Callable[[], Any], context: int | None, parallel: int, queue: int
) -> tuple[dict[str, Handler], Worker]:
    """`load` is called last, once the small files have been found good."""
    tokenizer, kind = source.tokenizer(), source.kind
    longest = tokenizer.model_max_length
    prompter = Prompter(tokenizer, source.config, context)
    is_file = source.checkpoint.format == "gguf"
    folder = None if is_file else locate(source.name, source.revision)
    if folder is None or (kind.can_generate() and not folder.fetch([MODULES])):
        engine = Engine(load(), tokenizer, parallel)
        worker = Worker(engine, parallel + queue)
        completions = Completions(source.name, prompter, engine, worker)
        return {"chat/completions": completions.chat, "completions": completions.text}, worker
    if kind.main_input_name != "input_ids" or kind.__name__.endswith("Classification"):
        raise ValueError(
            f"serve: {source.name} is a {kind.__name__}; name a language model or a model that "
            "embeds text"
        )
    pooling = read_pooling(folder)
    model = load()
    longest = min(pooling.longest or longest, _positions(model) or prompter.context)
    # An input may fill the context, since no answer follows it.
    prompter.context = min(prompter.context, longest) + 1
    worker = Worker(None, parallel + queue)
    return {"embeddings": Embeddings(source.name, prompter, model, pooling, worker).create}, worker


def _positions(model: Any) -> int | None:
    """RoBERTa and its kin count positions from past the padding's, so fewer of them are usable."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return None if padding is None else int(model.config.max_position_embeddings - padding - 1)
