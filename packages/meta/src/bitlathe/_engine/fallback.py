"""Steps any transformers model through its own code, one sequence at a time."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bitlathe._engine.context import attention_layers
from bitlathe._engine.pool import Lease, Pool
from bitlathe._engine.runner import Output, Span, fetch

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


class CacheState:
    """One of transformers' caches, with a lease for the bytes that it is expected to take."""

    def __init__(self, runner: TransformersRunner, prompt_length: int) -> None:
        self._runner, self.prompt_length = runner, prompt_length
        self.length, self.is_long = 0, False
        self.cache: Any = None
        self.inputs: dict[str, Any] = {}
        """Those of the last call of `generate`, for a model that only `generate` can step."""
        self._leases: list[Lease] = []

    def reserve(self, tokens: int, drafted: int = 0) -> None:
        held = sum(lease.nbytes for lease in self._leases)
        if (needed := self._runner.bytes_for(self.length + tokens)) > held:
            self._leases.append(self._runner.pool.lease(needed - held))

    def can_return_to(self, length: int) -> bool:
        """A sliding layer whose window is full has forgotten what came before it."""
        is_whole = self.length < self._runner.forgets_after
        return length == self.length or (is_whole and 0 < length < self.length)

    def truncate(self, length: int) -> None:
        if length < self.length:
            self.cache.crop(length - self.length)
        self.length = length

    def fork(self, length: int) -> CacheState:
        other = copy.copy(self)
        other._leases = [self._runner.pool.lease(self._runner.bytes_for(length))]
        other.cache = copy.copy(self.cache)  # a step replaces its tensors, and writes to none
        other.cache.layers = list(map(copy.copy, self.cache.layers))
        other.truncate(length)
        try:
            for layer in other.cache.layers:  # a view would hold on to all that it was cut from
                if layer.keys is not None:
                    layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        except RuntimeError as error:  # as torch's allocators say it
            raise MemoryError("the cache could not be copied") from error
        return other

    def leases(self) -> Iterator[Lease]:
        return iter(self._leases)


class TransformersRunner:
    vocabulary: int | None = None

    def __init__(self, model: Any, pool: Pool, reason: str) -> None:
        self.model, self.pool, self.reason = model, pool, reason
        config = model.config.get_text_config(decoder=True)
        self._layers = attention_layers(config, model.dtype.itemsize)
        self.forgets_after = min((it for _, it in self._layers if it), default=math.inf)
        self.short_length = math.inf
        self.is_remote: bool = model.device.type != "cpu"
        self.reads_chunks = _has_plain_cache(model, config)
        self._has_bare_state = "state" in _parameters(model)
        self._dynamic_ropes = list(_dynamic_ropes(model))

    def new_state(self, prompt_length: int) -> CacheState:
        return CacheState(self, prompt_length)

    def bytes_for(self, tokens: int, drafted: int = 0) -> int:
        tokens = -(-tokens // 64) * 64
        return sum(size * min(tokens, window or tokens) for size, window in self._layers)

    @torch.no_grad()
    def run(self, spans: list[Span], *, greedy: bool = False) -> Output:
        rows = []
        for span in spans:
            logits = self._step(span)
            span.state.length += len(span.tokens)
            rows.append(logits[len(logits) - span.logits :].float())
        return Output(fetch(torch.cat(rows), greedy))

    def _step(self, span: Span) -> Tensor:
        if self.reads_chunks:
            return self._forward(span)
        if self._has_bare_state:
            return self._recur(span)
        self._reset_ropes()
        try:
            return self._generate(span)
        finally:
            self._reset_ropes()  # or the model would seem to have been changed

    def _reset_ropes(self) -> None:
        """A dynamic RoPE keeps the frequencies of the longest text that it has seen, anybody's."""
        for rope, prefix in self._dynamic_ropes:
            setattr(rope, f"{prefix}inv_freq", getattr(rope, f"{prefix}original_inv_freq"))
            setattr(rope, f"{prefix}max_seq_len_cached", rope.original_max_seq_len)

    def _ids(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], dtype=torch.int64, device=self.model.device)

    def _forward(self, span: Span) -> Tensor:
        from transformers import DynamicCache

        model, state = self.model, span.state
        if state.cache is None:
            state.cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        ids, keep = self._ids(span.tokens), max(span.logits, 1)
        output = model(input_ids=ids, cache=state.cache, use_cache=True, logits_to_keep=keep)
        logits: Tensor = output.logits[0]
        return logits

    def _recur(self, span: Span) -> Tensor:
        output = self.model(self._ids(span.tokens), state=span.state.cache, use_cache=True)
        span.state.cache = output.state
        logits: Tensor = output.logits[0]
        return logits

    def _generate(self, span: Span) -> Tensor:
        """`generate` is asked for one token, since it alone knows how to step such a model."""
        state, is_seq2seq = span.state, self.model.config.is_encoder_decoder
        inputs, new, name = state.inputs, self._ids(span.tokens), "input_ids"
        if is_seq2seq:
            if span.logits > 1:
                raise ValueError("a model with an encoder gives no logprobs for its prompt")
            name = "decoder_input_ids"
            if not inputs:
                prompt, new = new[:, : state.prompt_length], new[:, state.prompt_length :]
                inputs["input_ids"] = prompt
                inputs["encoder_outputs"] = self.model.get_encoder()(prompt, return_dict=True)
                inputs[name] = self._generate_one(inputs, None).sequences[:, :-1]
        inputs[name] = torch.cat([inputs[name], new], 1) if name in inputs else new
        result = self._generate_one(inputs, state.cache)
        # Without a cache that counts its tokens, `generate` would take the whole text for new.
        cache = result.get("cache")
        is_counted = hasattr(cache, "layers") or hasattr(cache, "self_attention_cache")
        is_counted = is_counted and cache.get_seq_length() == inputs[name].shape[1]
        state.cache = cache if is_counted else None
        if span.logits > 1:
            return torch.cat([self.model(inputs[name]).logits[0, :-1], result.logits[0]])
        logits: Tensor = result.logits[0]
        return logits

    def _generate_one(self, inputs: dict[str, Any], cache: Any) -> Any:
        return self.model.generate(
            **inputs,
            **({} if cache is None else {"cache": cache}),
            attention_mask=torch.ones_like(inputs["input_ids"]),
            max_new_tokens=1,
            min_length=0,
            min_new_tokens=None,
            do_sample=False,
            penalty_alpha=None,
            stop_strings=None,
            num_beams=1,
            num_return_sequences=1,
            pad_token_id=0,
            cache_implementation=None,
            return_dict_in_generate=True,
            output_logits=True,
        )


def _parameters(model: Any) -> set[str]:
    forward = getattr(model, "get_base_model", lambda: model)().forward  # under peft's wrapper
    return set(inspect.signature(forward).parameters)


def _dynamic_ropes(model: Any) -> Iterator[tuple[Any, str]]:
    """Each such module, with the start of its attributes' names for a type of layer."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind == "dynamic":
                yield module, f"{layer_type}_" if layer_type else ""


def _has_plain_cache(model: Any, config: Any) -> bool:
    """Whether the model needs only a cache of keys and values, which it can fill in any chunks."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    rope = getattr(config, "rope_parameters", None) or {}
    scalings = {it.get("rope_type") for it in (rope, *rope.values()) if isinstance(it, dict)}
    return not (
        model.config.is_encoder_decoder
        or not {"cache", "logits_to_keep"} <= _parameters(model)
        or set(kinds or ()) - _ATTENTION
        or scalings & {"longrope", "dynamic"}  # they depend on the prompt's length
        or any(it.is_prompt_learning for it in getattr(model, "peft_config", {}).values())
    )
