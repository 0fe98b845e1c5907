"""A chat template: what it can take, and the prompt that it writes for a conversation.

Control tokens that a conversation spells are wrapped in transformers' markers before the template
sees them, and are then tokenized as text.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from transformers.utils.chat_template_utils import mark_control_tokens

from bitlathe._chat import history, sandbox, sandboxed
from bitlathe._chat.answers import Json
from bitlathe._chat.syntaxes import dialect_of
from bitlathe._chat.tools import Tool

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SECONDS = 3
_OUR_VARIABLES = {
    *("messages", "conversations", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}
_PROBE = "bitlathe-probe"
_EXAMPLE = {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}


class Template:
    """A confined one runs in another process, where it cannot hang or exhaust this one."""

    def __init__(
        self, text: str, tokenizer: PreTrainedTokenizerBase, longest: int, is_confined: bool
    ) -> None:
        self.text, self._longest, self._is_confined = text, longest, is_confined
        self.dialect = dialect = dialect_of(text, tokenizer)
        self._special = {name: str(it) for name, it in tokenizer.special_tokens_map.items()}
        named = getattr(tokenizer, "chat_control_tokens", None)
        control = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special
            or token.content in dialect.marks.tokens
            or (token.content in (text if named is None else named) and token.content.strip())
        }
        self._control = _any_of(control)
        # Templates split an earlier answer at these, and the model itself wrote them there.
        self._control_in_answers = _any_of(control.difference(dialect.thought_marks))
        # A template that writes a list as Python does, or as ASCII, spells out the markers.
        start, end = mark_control_tokens("a", re.compile("a")).split("a")
        self._escaped = re.compile(
            rf"(?:\\U{ord(start):08x}|\\udb80\\udc00)({self._control.pattern})"
            rf"(?:\\U{ord(end):08x}|\\udb80\\udc01)"
        )
        self._marked_form = rf"{start}\1{end}"
        self._efforts: dict[str, bool] = {}

    def reads(self, variable: str) -> bool:
        return (
            re.search(rf"\{{[{{%][^}}]*(?<![.'\"\w]){variable}\b(?!['\"])", self.text) is not None
        )

    def render(
        self,
        messages: list[Json],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        continues: bool,
    ) -> str:
        """Up to the start of the next answer, or to the end of the last message's text."""
        for name in variables:
            if name in _OUR_VARIABLES or name in self._special:
                raise ValueError(f"chat_template_kwargs cannot set {name}")
        messages = list(map(self._marked_message, messages))
        functions = self._marked([history.function_for(self.text, tool) for tool in tools])
        messages = self._recast(messages, functions)
        variables = self._marked(dict(variables))
        if functions and self.dialect.has_tools:
            variables |= {"tools": [{"type": "function", "function": it} for it in functions]}
        if continues:
            field = "content" if messages[-1]["content"] else "reasoning_content"
            variables |= {"continue_final_message": field}
        else:
            variables |= {"add_generation_prompt": True}
        return self._escaped.sub(self._marked_form, self._run(messages, variables))

    def _recast(self, messages: list[Json], functions: list[Json]) -> list[Json]:
        dialect, syntax = self.dialect, self.dialect.calls
        if functions and not dialect.has_tools:
            messages = history.with_tools_described(messages, functions, syntax.write([_EXAMPLE]))
        if not dialect.has_tools:
            messages = history.with_results_as_user(history.with_calls_as_text(messages, syntax))
        elif "tool_calls" not in self.text:
            messages = list(history.with_calls_as_text(messages, syntax))
        else:
            messages = list(history.with_call_ids(messages, syntax))
        roles = [message["role"] for message in messages]
        if roles[0] == "system" and not self._takes_system:
            messages = history.with_system_as_user(messages, 0)
        elif "system" in roles[1:] and not self._takes_later_system:
            messages = history.with_system_as_user(messages, 1)
        merged = history.alternating(messages)
        if len(merged) < len(messages) and not self._takes_repeated_user:
            messages = merged
        if syntax.is_one_call_a_message:
            messages = history.with_one_call_a_message(messages)
        return list(map(dialect.for_template, messages))

    @cached_property
    def _takes_system(self) -> bool:
        return self._shows("system", "user")

    @cached_property
    def _takes_later_system(self) -> bool:
        first = ["system"] * self._takes_system  # a later one may replace it
        return self._shows(*first, "user", "assistant", "system", "user")

    @cached_property
    def _takes_repeated_user(self) -> bool:
        return self._shows("user", "user")

    def takes_effort(self, effort: str) -> bool:
        if effort not in self._efforts:
            self._efforts[effort] = self._shows("user", reasoning_effort=effort)
        return self._efforts[effort]

    def _shows(self, *roles: str, **variables: str) -> bool:
        """Whether every message of such a conversation gets into the prompt, in its place."""
        messages = [{"role": role, "content": f"{_PROBE}{at}"} for at, role in enumerate(roles)]
        try:
            prompt = self._run(messages, {"add_generation_prompt": True, **variables})
        except sandbox.OverLimit:
            raise
        except ValueError:
            return False
        places = [prompt.find(message["content"]) for message in messages]
        return min(places) >= 0 and places == sorted(places)

    def _run(self, messages: list[Json], variables: Mapping[str, Any]) -> str:
        variables = self._special | dict(variables)
        if not self._is_confined:
            return sandboxed.render(self.text, messages, self._longest, variables)
        arguments = {"messages": messages, "longest": self._longest, "variables": variables}
        try:
            return str(sandbox.run("render", _SECONDS, template=self.text, **arguments))
        except sandbox.OverLimit as error:
            raise sandbox.OverLimit(f"the model's chat template failed: {error}") from None

    def _marked_message(self, message: Json) -> Json:
        marked: Json = self._marked(message)
        if message["role"] == "assistant":
            content = encodable(message["content"])
            marked["content"] = mark_control_tokens(content, self._control_in_answers)
        return marked

    def _marked(self, value: Any) -> Any:
        """transformers leaves out the keys."""
        if isinstance(value, dict):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._marked, value))
        if isinstance(value, str):
            return mark_control_tokens(encodable(value), self._control)
        return value


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def encodable(text: str) -> str:
    """Bytes of a command line that are not UTF-8 arrive as surrogates, which tokenizers refuse."""
    return text.encode(errors="replace").decode()
