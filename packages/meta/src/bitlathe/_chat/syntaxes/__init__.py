"""The ways in which models write reasoning and tool calls, and which of them a template uses.

To add a syntax of calls, subclass `CallSyntax` in a file of its own and give it a row in `_CALLS`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from bitlathe._chat.syntaxes.calls import CallSyntax
from bitlathe._chat.syntaxes.dialect import Dialect, Thought
from bitlathe._chat.syntaxes.function_tags import FunctionJson, FunctionTags
from bitlathe._chat.syntaxes.gemma import GemmaCalls
from bitlathe._chat.syntaxes.glm import GlmCalls
from bitlathe._chat.syntaxes.harmony import Harmony
from bitlathe._chat.syntaxes.json_calls import JsonCalls
from bitlathe._chat.syntaxes.llama import LlamaCalls
from bitlathe._chat.syntaxes.mistral import MistralCalls
from bitlathe._chat.syntaxes.python_calls import PythonCalls
from bitlathe._chat.syntaxes.response_template import Described

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_THOUGHTS = (
    Thought("<think>", "</think>"),
    Thought("<|START_THINKING|>", "<|END_THINKING|>"),
    Thought("<|inner_prefix|>", "<|inner_suffix|>"),
    Thought("[THINK]", "[/THINK]", is_content_part=True),
    Thought("<|channel>", "<channel|>", label="thought"),
)
_OWN_THOUGHT = re.compile(r"</(\w+[:|]think|think:\w+)>")
"""Such as `</seed:think>`."""
_USUAL = JsonCalls("<tool_call>", "</tool_call>")
"""Also what a model is taught in its system prompt, if its template has no tools."""
_PYTHON = PythonCalls("<|tool_call_start|>", "<|tool_call_end|>")
_CALLS: list[tuple[tuple[str, ...], CallSyntax | None]] = [
    (("<invoke name=",), None),
    (("<|tool_call>", "call:"), GemmaCalls()),
    (("<tool_call>", "</arg_key>\n"), GlmCalls("\n")),
    (("<tool_call>", "<arg_key>"), GlmCalls("")),
    (("<seed:tool_call>",), FunctionTags("<seed:tool_call>", "</seed:tool_call>")),
    (("<tool_call>", "<parameter="), FunctionTags("<tool_call>", "</tool_call>")),
    (("<function=",), FunctionJson()),
    (("[TOOL_CALLS]", "[CALL_ID]"), MistralCalls(has_ids=True)),
    (("[TOOL_CALLS]", "[ARGS]"), MistralCalls()),
    (("[TOOL_CALLS]",), MistralCalls(is_list=True)),
    (("<|tool_call_start|>",), _PYTHON),
    (("List of tools: ",), _PYTHON),
    (("<TOOLCALL>",), JsonCalls("<TOOLCALL>", "</TOOLCALL>", is_list=True)),
    (("<tool_calls>[",), JsonCalls("<tool_calls>", "</tool_calls>", is_list=True)),
    (("<tool_calls>", '"name"'), JsonCalls("<tool_calls>", "</tool_calls>")),
    (("<|tool_call|>",), JsonCalls("<|tool_call|>", "<|/tool_call|>", is_list=True)),
    (("<tool_call>",), _USUAL),
    (("<|python_start|>",), LlamaCalls("<|python_start|>", "<|python_end|>")),
    (('"parameters": dictionary',), LlamaCalls()),
]
"""The first row whose texts are all in a template is its syntax. None is one that we lack."""


class Features(NamedTuple):
    tools: bool
    """Whether the model knows tools from its training. Any other gets them in its system prompt."""
    reasoning: bool


def features_of(template: str) -> Features:
    dialect = _from_text(template, {})
    return Features(dialect.has_tools, dialect.thought is not None)


def dialect_of(template: str, tokenizer: PreTrainedTokenizerBase) -> Dialect:
    dialect = _from_text(template, tokenizer.get_added_vocab())
    is_described = getattr(tokenizer, "response_template", None) and _reads_tools(template)
    return Described(tokenizer, dialect) if is_described and not dialect.has_tools else dialect


def _from_text(template: str, added: Mapping[str, int]) -> Dialect:
    """Where the template writes no mark itself, the vocabulary may still have it."""
    if "<|channel|>" in template and "<|message|>" in template:
        return Harmony(added)
    thoughts = [Thought(f"<{tag}>", f"</{tag}>") for tag in _OWN_THOUGHT.findall(template)]
    thoughts += [each for where in (template, added) for each in _THOUGHTS if each.closer in where]
    thought = thoughts[0] if thoughts else None
    if thought and "reasoning_content" in template:
        thought = thought._replace(is_content_part=False)
    rows = [syntax for texts, syntax in _CALLS if all(text in template for text in texts)]
    rows += [syntax for syntax in (_PYTHON, _USUAL) if syntax.opener in added]
    calls = rows[0] if rows and _reads_tools(template) else None
    return Dialect(thought, calls or _USUAL, calls is not None, added)


def _reads_tools(template: str) -> bool:
    return re.search(r"\{[{%][^}]*\btools\b", template) is not None
