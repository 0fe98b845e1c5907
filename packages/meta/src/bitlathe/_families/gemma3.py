"""Gemma 3, whose sliding layers have a rotation of their own."""

from __future__ import annotations

from torch import nn

from bitlathe._conversion import mlx
from bitlathe._conversion.gguf import steps
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.ollama import Blob
from bitlathe._conversion.gguf.source import Source
from bitlathe._conversion.gguf.step import (
    Step,
    number,
)
from bitlathe._families import gemma2
from bitlathe._families.family import Family, Gguf, Mlx
from bitlathe._families.transformer import Heads, Transformer
from bitlathe_core import decoder as ops
from bitlathe_core.decoder import Columns

_CAP = number("final_logit_softcapping", "final_logit_softcapping")


def _read_local_rope(source: Source) -> None:
    keys, config = source.keys, source.config
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", default=1e4)}
    config["rope_parameters"] = {
        "full_attention": config["rope_parameters"],
        "sliding_attention": local,
    }


def _write_local_rope(draft: Draft) -> None:
    local = draft.config.rope_parameters["sliding_attention"]
    if local["rope_type"] != "default":
        draft.refuse("rope_type", local["rope_type"], "default, in sliding layers")
    draft.keys["rope.freq_base_swa"] = float(local["rope_theta"])


LOCAL_ROPE = Step(_read_local_rope, _write_local_rope)
OPTIONAL_CAP = Step(
    lambda source: _CAP.read(source) if source.keys.get("final_logit_softcapping") else None,
    lambda draft: _CAP.write(draft) if draft.config.final_logit_softcapping else None,
)


def _local_rope_for_mlx(draft: mlx.Draft) -> None:
    local = draft.config.rope_parameters["sliding_attention"]
    draft.content["rope_local_base_freq"] = local["rope_theta"]


_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content ~ '\\n\\n' "
    "if messages[0].role == 'system' else '' %}"
    "{% for turn in messages if turn.role != 'system' %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}\n"
    "{{ system if loop.first }}{{ turn.content | trim }}<end_of_turn>\n{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
)
"""ollama keeps its template in another file, and in another language."""


def _from_ollama(blob: Blob) -> None:
    epsilon = "attention.layer_norm_rms_epsilon"
    own_keys = ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base")
    flags = {f"tokenizer.ggml.add_{name}_token" for name in ("padding", "unknown")}
    is_marked = any(map(blob.get, own_keys)) or flags & blob.metadata.keys()
    if not (is_marked or blob.has_towers or blob.get(epsilon) is None):
        return
    blob.default(epsilon, 1e-6)
    blob.default("rope.freq_base", blob.get("rope.global.freq_base") or 1e6)
    blob.default("rope.freq_base_swa", blob.get("rope.local.freq_base"))
    if isinstance(context := blob.get("context_length"), int) and context >= 131_072:
        blob.default("rope.scaling.factor", 8.0)  # all but the smallest models are stretched
    blob.metadata.setdefault("tokenizer.chat_template", _TEMPLATE)


_LAYERS = (
    *gemma2.layers(depth_of_27b=62),
    steps.windows(period=6, default=0),
    LOCAL_ROPE,
    OPTIONAL_CAP,
)


class Gemma3(gemma2.Gemma2):
    head_norms = "q_norm", "k_norm"
    has_rope_types = True

    def attend(self, module: nn.Module, index: int, heads: Heads, out: Columns) -> ops.Attention:
        return Transformer.attend(self, module, index, heads, out)

    def head(self, root: nn.Module) -> ops.Head:
        """The class that takes images does not cap its logits."""
        head = super().head(root)
        return head if root.config is self.config else head._replace(cap=None)


GEMMA3 = Family(
    "Gemma 3",
    "gemma3_text",
    "gemma3.Gemma3TextModel",
    "Gemma3ForCausalLM",
    Gguf("gemma3", _LAYERS, gemma2.NAMES, ollama=_from_ollama),
    Mlx(
        (mlx.ANY_ROPE, mlx.full_attention_every("sliding_window_pattern"), _local_rope_for_mlx),
        fits_float16=False,
    ),
    step=Gemma3,
    wrappers=("gemma3.Gemma3ForConditionalGeneration",),
)
