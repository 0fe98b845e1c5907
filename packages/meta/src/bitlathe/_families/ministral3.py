"""Ministral 3 and the language model of Mistral 3, whose queries grow with their position."""

from __future__ import annotations

import math

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.ollama import Blob
from bitlathe._conversion.gguf.rope import (
    rope,
)
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import (
    Step,
)
from bitlathe._families import llama
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.mistral import MISTRAL, Mistral
from bitlathe._families.transformer import Heads
from bitlathe_core import decoder as ops

_TEMPERATURE = "attention.temperature_scale"


def _read_scaling(source: Source) -> None:
    keys, parameters = source.keys, source.config["rope_parameters"]
    if parameters["rope_type"] == "yarn":
        parameters["beta_fast"] = keys.number("rope.scaling.yarn_beta_fast", default=32.0)
        parameters["beta_slow"] = keys.number("rope.scaling.yarn_beta_slow", default=1.0)
        if keys.get(multiplier := "rope.scaling.yarn_log_multiplier"):
            growth = 0.1 * math.log(max(parameters["factor"], 1))
            parameters["attention_factor"] /= 1 + growth * keys.number(multiplier)
    if keys.get("expert_count"):
        keys.refuse("expert_count", keys.get("expert_count"), "dense models with such a rotation")
    if not keys.get(_TEMPERATURE):
        source.config["architectures"] = [MISTRAL.causal_lm]
    elif parameters["rope_type"] == "yarn":
        parameters["llama_4_scaling_beta"] = keys.number(_TEMPERATURE)
    else:
        keys.refuse(_TEMPERATURE, keys.get(_TEMPERATURE), "that of dense models with YaRN")


def _write_scaling(draft: Draft) -> None:
    parameters = draft.config.rope_parameters
    if beta := parameters.get("llama_4_scaling_beta"):
        if parameters["rope_type"] != "yarn":
            draft.refuse("rope_type", parameters["rope_type"], "yarn, with llama_4_scaling_beta")
        draft.keys[_TEMPERATURE] = float(beta)


class Ministral3(Mistral):
    def position(self, module: nn.Module, index: int, heads: Heads) -> None:
        super().position(module, index, heads)
        rope = self.config.rope_parameters
        growth, period = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
        self.builder.add(ops.Temperature(heads.queries, growth, period))


def _from_ollama(blob: Blob) -> None:
    own_keys = {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": _TEMPERATURE,
    }
    if blob.lacks_pre_tokenizer and (blob.has_towers or any(map(blob.get, own_keys))):
        blob.metadata["tokenizer.ggml.pre"] = "tekken"
    for theirs, key in own_keys.items():
        blob.default(key, blob.get(theirs))


MINISTRAL3 = Family(
    "Ministral 3",
    "ministral3",
    "ministral3.Ministral3Model",
    "Ministral3ForCausalLM",
    Gguf(
        "mistral3",
        (
            rope("llama3", "longrope", "beta_fast", "beta_slow"),
            *llama.LAYERS,
            steps.ONE_WINDOW,
            Step(_read_scaling, _write_scaling),
        ),
        ollama=_from_ollama,
        recognizes=lambda keys: keys.get(_TEMPERATURE) or keys.get("rope.scaling.type") == "yarn",
    ),
    Mlx((mlx.no_window, mlx.ANY_ROPE)),
    step=Ministral3,
    wrappers=MISTRAL.wrappers,
)
