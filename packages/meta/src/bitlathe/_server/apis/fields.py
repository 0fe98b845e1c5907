"""The fields that several APIs share.

An unknown field is ignored, as clients send many. One that changes the answer at OpenAI, vLLM or
llama-server, and that this server cannot honour, is refused unless its value changes nothing.
"""

from __future__ import annotations

import hashlib
import json
import secrets
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from bitlathe._chat.answers import Json
from bitlathe._chat.grammars import Format
from bitlathe._chat.planning import Options
from bitlathe._engine.sampling import Sampling
from bitlathe._server import limits

Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[list[Stop], Field(max_length=16, fail_fast=True)]
# Without `fail_fast`, a long list of wrong items takes seconds to describe.
_Tokens = Annotated[list[int], Field(fail_fast=True)]
SEVERAL = Field(min_length=1, max_length=limits.ITEMS, fail_fast=True)
Texts = str | _Tokens | Annotated[list[str], SEVERAL] | Annotated[list[_Tokens], SEVERAL]
Messages = Annotated[list[Json], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
Tools = Annotated[list[Json], Field(max_length=limits.ITEMS, fail_fast=True)]

_NOTHING: tuple[Any, ...] = ("", [], {})
_HARMLESS: dict[str, tuple[Any, ...]] = {
    # OpenAI
    **dict.fromkeys(("audio", "functions", "function_call", "moderation", "suffix"), _NOTHING),
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM
    **dict.fromkeys(("allowed_token_ids", "bad_words", "chat_template", "documents"), _NOTHING),
    **dict.fromkeys(("logits_processors", "logprob_token_ids", "prompt_embeds"), _NOTHING),
    **dict.fromkeys(("guided_whitespace_pattern", "structural_tag", "vllm_xargs"), _NOTHING),
    **dict.fromkeys(("mm_processor_kwargs", "repetition_detection"), _NOTHING),
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search", "echo"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning"), (True,)),
    "add_special_tokens": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "truncate_prompt_tokens": (),
    # llama-server
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "xtc_probability"), (0,)),
    **dict.fromkeys(("n_indent", "n_keep", "n_probs", "grammar_lazy", "post_sampling_probs"), (0,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("grammar_triggers", "lora", "samplers", "generation_prompt"), _NOTHING),
    **dict.fromkeys(("tfs_z", "typical_p", "typ_p", "parse_tool_calls"), (1,)),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (-1,),
}
"""The fields that are not supported, unless a body declares them, and their harmless values."""


def each_text(texts: Texts) -> list[Any]:
    """A list of the strings, or of the lists of tokens."""
    is_one = isinstance(texts, str) or not texts or isinstance(texts[0], int)
    return [texts] if is_one else list(texts)


def named(*names: str, **rules: Any) -> Any:
    """A field that other servers know by other names. It is None by default."""
    return Field(None, validation_alias=AliasChoices(*names), **rules)


class Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    harmless: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, values in cls.harmless.items():
            value = given.get(name)
            if value is not None and value not in values and name not in cls.model_fields:
                raise ValueError(f"{name} is not supported; leave it out")
        return {name: value for name, value in given.items() if value is not None}


class Body(Object):
    model: str = ""


class _Schema(Object):
    given: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(Object):
    """Chat completions nest the schema, and the other APIs do not."""

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    json_schema: _Schema | None = None
    given: Json | None = named("schema")

    def format(self) -> Format | None:
        schema = self.json_schema.given if self.json_schema else self.given
        if schema is None and self.type == "json_schema":
            raise ValueError("a format of the type json_schema needs a schema")
        schema = {"type": "object"} if schema is None else schema
        return None if self.type == "text" else Format("json_schema", schema)


class _StructuredOutputs(Object):
    harmless = {
        **dict.fromkeys(("structural_tag", "whitespace_pattern"), _NOTHING),
        **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
    }
    given: Json | str | None = named("json")
    json_object: bool = False
    regex: str | None = None
    choice: list[Any] | None = None
    grammar: str | None = None


class Generating(Body):
    """A body of any API that generates."""

    harmless = _HARMLESS

    stream: bool = False
    ignore_eos: bool = False
    stop_token_ids: list[int] = Field([], max_length=limits.ITEMS, fail_fast=True)

    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = named("repetition_penalty", "repeat_penalty")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] = {}

    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    json_schema: Json | str | None = named("json_schema", "guided_json")
    grammar: str | None = named("grammar", "guided_grammar")
    guided_regex: str | None = None
    guided_choice: list[Any] | None = None

    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    cache_salt: str = ""
    cache_prompt: bool = True

    @field_validator("logit_bias", mode="wrap")
    @classmethod
    def _check_bias(cls, given: Any, validate: Any) -> Any:
        if isinstance(given, dict) and len(given) > limits.ITEMS:
            raise ValueError(f"it may have {limits.ITEMS} tokens at most")
        biases = validate(given)
        if any(abs(bias) > 100 for bias in biases.values()):
            raise ValueError("a bias must be from -100 to 100")
        return biases

    def options(self, format: Format | None, user: str = "", **others: Any) -> Options:
        """`format` and `user` are from the API's own fields for them."""
        sampling = {field.name: getattr(self, field.name) for field in fields(Sampling)}
        sampling["top_k"] = self.top_k and max(self.top_k, 0)  # other servers' -1 keeps every token
        names = [user, self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt]
        names.append("" if self.cache_prompt else secrets.token_hex())
        return Options(
            sampling=sampling,
            stop_tokens=self.stop_token_ids,
            ignores_end=self.ignore_eos,
            format=self._one_format(format),
            cache_name=hashlib.sha256(json.dumps(names).encode()).hexdigest(),
            cache_salt="" if self.cache_salt else None,  # the name holds it, in a bounded size
            **others,
        )

    def _one_format(self, own: Format | None) -> Format | None:
        inner = self.structured_outputs
        schemas = (self.json_schema, inner.given, {"type": "object"} if inner.json_object else None)
        formats = [
            *filter(None, [own]),
            *(Format.of_schema(it) for it in schemas if it is not None),
            *(Format("grammar", it) for it in (self.grammar, inner.grammar) if it),
            *(Format("regex", it) for it in (self.guided_regex, inner.regex) if it is not None),
            *(Format("choice", it) for it in (self.guided_choice, inner.choice) if it is not None),
        ]
        if len(formats) > 1:
            raise ValueError("give only one response format, schema, grammar, regex or choice")
        return formats[0] if formats else None


class Reasoning(Object):
    effort: str | None = None


class Chatting(Generating):
    """A body of any API that takes a conversation."""

    chat_template_kwargs: Json = {}
    reasoning_budget: int | None = named(
        "thinking_token_budget",
        "thinking_budget_tokens",
        "reasoning_budget_tokens",
        "reasoning_budget",
        ge=-1,
    )

    @property
    def budget(self) -> int | None:
        return None if self.reasoning_budget == -1 else self.reasoning_budget


def text_of(content: Any, where: str, kinds: tuple[str, ...] = ("text",)) -> str:
    """A string, or the parts of those kinds as one."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"{where} must be a string or a list of parts")
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": kind, "text": str(text)} if kind in kinds:
                texts.append(text)
            case _:
                raise ValueError(f"{where}.{index} must be text; nothing else is supported")
    return "\n".join(texts)
