"""Runs a call of a family's backbone as one step, if its arguments ask for nothing else."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache

from bitlathe._decoder.arguments import is_plain, masks_of, positions_of
from bitlathe._decoder.cache import Contents, contents_of
from bitlathe._decoder.plans import BACKBONES, BackbonePlan
from bitlathe._families.guard import Declined
from bitlathe.nn._layers import float_class

_EXTRAS = "output_attentions", "output_hidden_states", "output_router_logits"
_TAKEN = {
    *("input_ids", "attention_mask", "position_ids", "cache", "past_key_values", "use_cache"),
    *("return_dict", "tie_last_hidden_states", "logits_to_keep", *_EXTRAS),
}


def forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Raises Declined before anything has changed."""
    names = _parameters(float_class(type(model)).forward)
    given = dict(zip(names, args, strict=False), **kwargs)
    config = model.config
    check_outputs(config, given)
    plan = BACKBONES.get(model)
    others = {name for name, value in given.items() if value is not None} - _TAKEN
    if len(given) != len(args) + len(kwargs) or others.difference(
        embedding.argument for embedding in plan.description.embeddings
    ):
        raise Declined("the call has other arguments")

    cache, use_cache = given.get("cache"), given.get("use_cache")
    cache = given.get("past_key_values") if cache is None else cache
    use_cache = config.use_cache if use_cache is None else use_cache
    if cache is not None and not use_cache:
        raise Declined("the call has a cache, and use_cache is false")
    if cache is None and use_cache:
        cache = DynamicCache(config=config)
    output = plan.description.output_class(_step(model, plan, given, cache), cache)
    as_dict = given.get("return_dict")
    return output if (config.return_dict if as_dict is None else as_dict) else output.to_tuple()


def check_outputs(config: Any, given: dict[str, Any]) -> None:
    settings = vars(config)
    for name in _EXTRAS:
        if given.get(name, settings.get(name) or settings.get(f"_{name}")):
            raise Declined(f"{name} is set")


@functools.cache
def _parameters(method: Any) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    return [it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD][1:]


def _step(model: Any, plan: BackbonePlan, given: dict[str, Any], cache: Any) -> Tensor:
    ids: Any = given.get("input_ids")
    embedded = [given.get(embedding.argument) for embedding in plan.description.embeddings]
    if not all((it is None) != (ids is None) for it in embedded):
        raise Declined("the call needs either ids or embeddings")
    source: Any = embedded[0] if ids is None else ids
    if not is_plain(source, 3 if ids is None else 2):
        raise Declined("its input is not a plain tensor")
    batch, tokens = source.shape[:2]
    past = 0 if cache is None else int(cache.get_seq_length())
    mask = given.get("attention_mask")
    masks = masks_of(mask, plan.shape.windows, batch, past, tokens)
    positions = positions_of(given.get("position_ids"), batch, past, tokens)
    if mask is None and cache is None and positions != positions_of(None, batch, 0, tokens):
        raise Declined("the positions may mark packed sequences")
    if tokens > 1 and plan.context is not None and max(positions) >= plan.context:
        raise ValueError(
            f"the prompt reaches {max(positions) + 1:,} tokens, and the model's context is "
            f"{plan.context:,}; shorten it, or raise config.max_position_embeddings"
        )
    if ids is None:
        x = _checked(plan, embedded, batch, tokens)
    contents = Contents(plan, batch) if cache is None else contents_of(cache, plan, batch)
    if ids is not None:
        tables = (getattr(model, embedding.module) for embedding in plan.description.embeddings)
        x = _checked(plan, [table(ids) for table in tables], batch, tokens)

    # As in the model's own forward, layers that only read the cache skip the unwanted tokens.
    keep = given.get("logits_to_keep")
    skips = isinstance(keep, int) and keep > 0 and not plan.description.cache_layers[-1]
    outputs = min(keep or tokens, tokens) if skips else tokens
    drafted = contents.before_step(tokens)
    return plan.step(x, contents.rows, positions, masks, outputs, drafted).view(batch, outputs, -1)


def _checked(plan: BackbonePlan, embedded: list[Any], batch: int, tokens: int) -> Tensor:
    for x, embedding in zip(embedded, plan.description.embeddings, strict=True):
        expected = (
            (batch, tokens),
            batch * tokens * embedding.columns.width,
            plan.dtype,
            plan.device,
        )
        if not (is_plain(x, 3) or is_plain(x, 4)) or (
            (x.shape[:2], x.numel(), x.dtype, x.device) != expected
        ):
            raise Declined("the embeddings are not of the model's kind")
    return plan.join(embedded)
