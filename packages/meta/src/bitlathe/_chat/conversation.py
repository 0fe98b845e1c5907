"""A conversation that forgets its oldest turns when the context is full."""

from __future__ import annotations

from contextlib import suppress

from bitlathe._chat.answers import Answer, Json
from bitlathe._chat.planning import Chat, Options, Plan, Planner
from bitlathe._chat.prompts import PromptTooLong


class Conversation:
    def __init__(self, planner: Planner, system: str | None, reasoning_effort: str | None) -> None:
        self._planner, self._effort = planner, reasoning_effort
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[list[Json]] = []

    def plan(self, question: str, options: Options) -> tuple[Plan, int]:
        """The plan that asks this next, and how many old turns were dropped to fit it."""
        context = self._planner.prompter.context
        longest = context - min(options.max_tokens or context, context // 4)
        alone = self._plan([], question, options)
        for dropped in range(len(self._turns)):
            with suppress(PromptTooLong):
                plan = self._plan(self._turns[dropped:], question, options)
                if len(plan.prompt) <= longest:
                    del self._turns[:dropped]
                    return plan, dropped
            # Dropping a turn spoils the cache, so make room for several more at once.
            longest = context // 2
        dropped, self._turns = len(self._turns), []
        return alone, dropped

    def add(self, question: str, answer: Answer) -> None:
        # Some templates refuse an answer with no text, as when it was stopped in its thought.
        message = answer.message | {"content": answer.text or "..."}
        self._turns.append([{"role": "user", "content": question}, message])

    def clear(self) -> None:
        self._turns = []

    def _plan(self, turns: list[list[Json]], question: str, options: Options) -> Plan:
        earlier = [message for turn in turns for message in turn]
        messages = [*self._system, *earlier, {"role": "user", "content": question}]
        return self._planner.chat(Chat(messages, reasoning_effort=self._effort), options)
