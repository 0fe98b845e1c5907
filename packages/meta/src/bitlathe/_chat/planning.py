"""From what a user asks to all that its answer needs. It takes a tokenizer, and no model."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bitlathe._chat import grammars, history
from bitlathe._chat.answers import Json
from bitlathe._chat.grammars import Format
from bitlathe._chat.lark import Lark
from bitlathe._chat.marks import Marks
from bitlathe._chat.prompts import Prompter
from bitlathe._chat.syntaxes.dialect import Parser, Start, TagParser
from bitlathe._chat.templates import Template
from bitlathe._chat.tools import Tool, Toolbox
from bitlathe._engine.sampling import Sampling

EFFORTS = {
    **{"none": 0, "minimal": 512, "low": 2048, "medium": 8192},
    **dict.fromkeys(("high", "xhigh", "max")),
}
"""Each with the most tokens of reasoning, for a template that knows of no efforts."""
_SWITCHES = ("enable_thinking", "thinking")
_NO_MARKS = Marks((), {})
_PLAIN_PARSER = partial(TagParser, None, _NO_MARKS, Start.IN_TEXT, None)


@dataclass(frozen=True)
class Options:
    """For any answer."""

    max_tokens: int | None = None
    """None is the rest of the context."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Sampling`. One that is missing or None is the model's own."""
    stop: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    ignores_end: bool = False
    format: Format | None = None
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    prediction: str = ""
    cache_salt: str | None = ""
    cache_name: str = ""


@dataclass(frozen=True)
class Chat:
    """A conversation, with messages and tools in OpenAI's form."""

    messages: Sequence[Any]
    tools: Sequence[Any] = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    is_effort_a_hint: bool = False
    """Whether a model that cannot reason may pass over the effort."""
    reasoning_budget: int | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False
    """Whether to go on with the last message, rather than answer it."""


@dataclass(frozen=True)
class Plan:
    prompt: list[int]
    max_tokens: int
    options: Options
    grammar: str | None
    prediction: list[int]
    continues_text: bool = True
    new_parser: Callable[[], Parser] = _PLAIN_PARSER
    marks: Mapping[int, str] = field(default_factory=dict)
    """The tokens that the parser must see."""
    most_calls: int | None = None
    reasoning_budget: int | None = None
    end_of_thought: Sequence[int] = ()


class Planner:
    """Any thread may use it. All that it refuses is a ValueError."""

    def __init__(self, prompter: Prompter, is_confined: bool = False) -> None:
        self.prompter, tokenizer = prompter, prompter.tokenizer
        texts = tokenizer.chat_template or {}
        texts = texts if isinstance(texts, dict) else {"default": texts}
        self._templates = {
            name: Template(text, tokenizer, prompter.most_characters, is_confined)
            for name, text in texts.items()
            if name in ("default", "tool_use")
        }
        self.marks = {mark for it in self._templates.values() for mark in it.dialect.marks.tokens}

    @property
    def has_template(self) -> bool:
        return bool(self._templates)

    def text(self, prompt: str | list[int], options: Options, add_special: bool = True) -> Plan:
        """A text or its tokens, to be continued."""
        if isinstance(prompt, str):
            tokens = self.prompter.text(prompt, add_special)
        else:
            tokens = self.prompter.checked(prompt)
        grammar = None
        if options.format is not None:
            lark = Lark(_NO_MARKS)
            grammars.check(grammar := lark.grammar(options.format.rule(lark)))
        return self._plan(tokens, options, grammar)

    def chat(self, chat: Chat, options: Options) -> Plan:
        if not self.has_template:
            raise ValueError(
                "this model has no chat template, so it can only continue a text; name an "
                "instruction-tuned model, or give it a template"
            )
        self.prompter.check_size([chat.messages, chat.tools, dict(chat.variables)])
        messages = history.checked(chat.messages)
        self.prompter.check_size([messages, chat.tools])  # now with the calls' arguments parsed
        tools = [Tool(tool, f"tools.{index}") for index, tool in enumerate(chat.tools)]
        toolbox = Toolbox.choose(tools, chat.tool_choice, chat.parallel_tool_calls)
        names = ("tool_use", "default") if toolbox else ("default", "tool_use")
        template = next(self._templates[name] for name in names if name in self._templates)
        dialect = template.dialect

        continued = _continued(messages, options, toolbox) if chat.continues else None
        if chat.continues and continued is None:
            messages = messages[:-1]
        variables, budget = _steering(template, chat)
        text = template.render(messages, tools if toolbox else [], variables, bool(continued))
        tokens = self.prompter.rendered(text)
        start = dialect.start(text, continued)

        if toolbox:
            toolbox.is_exclusive = toolbox.is_required or options.format is not None
            is_strict = any(tool.is_strict for tool in toolbox.tools.values())
            toolbox.is_constrained = toolbox.is_exclusive or is_strict or not dialect.has_tools
            # A model that never learnt to call would repeat its call, as nothing else is allowed.
            toolbox.is_parallel &= dialect.has_tools
        closer = dialect.thought.closer if dialect.thought else ""
        return self._plan(
            tokens,
            options,
            _grammar(template, start, options.format, toolbox),
            continues_text=continued is not None,
            new_parser=partial(dialect.parser, start, toolbox, tokens),
            marks=dialect.shown_marks(toolbox),
            most_calls=None if toolbox is None or toolbox.is_parallel else 1,
            reasoning_budget=budget if closer else None,
            end_of_thought=self._end_of_thought(closer) if closer and budget is not None else (),
        )

    def _end_of_thought(self, closer: str) -> list[int]:
        """Its tokens in the middle of a text, where no space is put before it."""
        before = self.prompter.encode("\n", False)
        tokens = self.prompter.encode(f"\n{closer}", False)
        return tokens[len(before) :] if tokens[: len(before)] == before else tokens

    def _plan(self, tokens: list[int], options: Options, grammar: str | None, **rest: Any) -> Plan:
        prompter = self.prompter
        sampling = Sampling.for_model(None, **options.sampling)
        prompter.check_tokens("logit_bias", list(sampling.logit_bias))
        prompter.check_tokens("stop_token_ids", options.stop_tokens)
        if grammar and options.ignores_end:
            raise ValueError("ignore_eos cannot go with a grammar, which ends the answer")
        room = prompter.context - len(tokens)
        most = room if options.max_tokens is None else min(room, options.max_tokens)
        expected = options.prediction[: 8 * most]  # no answer can repeat much more of it
        prediction = prompter.encode(expected, False) if expected else []
        prediction = [token for token in prediction if token < prompter.vocabulary]
        return Plan(tokens, most, options, grammar, prediction, **rest)


def _continued(messages: list[Json], options: Options, tools: Toolbox | None) -> Json | None:
    """The last message, unless it is empty."""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last or len(messages) == 1:
        raise ValueError("only an assistant's answer with no tool calls can be continued")
    if not (last["content"] or "reasoning_content" in last):
        return None
    if options.format is not None or (tools and tools.is_required):
        raise ValueError("a message cannot be continued under a response format or a forced tool")
    return last


def _steering(template: Template, chat: Chat) -> tuple[dict[str, Any], int | None]:
    """The template's variables, and the most tokens of reasoning."""
    effort, budget = chat.reasoning_effort, chat.reasoning_budget
    if effort is None:
        return dict(chat.variables), budget
    if effort not in EFFORTS:
        raise ValueError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, got {effort!r}")
    variables: dict[str, Any] = {it: effort != "none" for it in _SWITCHES if template.reads(it)}
    limit = EFFORTS[effort]
    if template.reads("reasoning_effort"):
        nearest = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
        is_known = re.search(f"['\"]{effort}['\"]", template.text)
        word = effort if is_known else nearest.get(effort, effort)
        is_taken = template.takes_effort(word)  # some know only "none" and "high"
        variables["reasoning_effort"] = word if is_taken else "high"
        limit = None if is_taken and effort != "none" else limit
    elif not (variables or template.dialect.thought or effort == "none" or chat.is_effort_a_hint):
        raise ValueError("this model does not reason; leave out reasoning_effort, or give 'none'")
    return variables | dict(chat.variables), limit if budget is None else budget


def _grammar(
    template: Template, start: Start, format: Format | None, tools: Toolbox | None
) -> str | None:
    if format is None and not (tools and tools.is_constrained):
        return None

    def written(ignores_loose_schemas: bool) -> str:
        lark = Lark(template.dialect.marks, ignores_loose_schemas)
        text = None if format is None else format.rule(lark)
        grammars.check(grammar := lark.grammar(template.dialect.grammar(lark, start, text, tools)))
        return grammar

    try:
        return written(False)
    except ValueError:
        # Nobody asked to hold a tool that is not strict to its schema, so it must not fail on it.
        if tools is None or all(tool.is_strict for tool in tools.tools.values()):
            raise
    return written(True)
