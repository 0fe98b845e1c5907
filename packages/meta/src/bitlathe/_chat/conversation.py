"""A conversation that forgets its oldest turns when the context is full."""

from __future__ import annotations

from contextlib import suppress

from bitlathe._chat.prompts import Message, Prompter, PromptTooLong


class Conversation:
    def __init__(self, prompter: Prompter, system: str | None) -> None:
        self._prompter = prompter
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[list[Message]] = []

    def prompt(self, question: str, answer_tokens: int = 0) -> tuple[list[int], int]:
        """The prompt that asks this next, and how many old turns were dropped to fit it."""
        context = self._prompter.context
        longest = context - min(answer_tokens, context // 4)
        alone = self._encode([], question)
        for dropped in range(len(self._turns)):
            with suppress(PromptTooLong):
                tokens = self._encode(self._turns[dropped:], question)
                if len(tokens) <= longest:
                    del self._turns[:dropped]
                    return tokens, dropped
            # Dropping a turn spoils the cache, so make room for several more at once.
            longest = context // 2
        dropped, self._turns = len(self._turns), []
        return alone, dropped

    def add(self, question: str, answer: str) -> None:
        self._turns.append(
            [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        )

    def clear(self) -> None:
        self._turns = []

    def _encode(self, turns: list[list[Message]], question: str) -> list[int]:
        earlier = [message for turn in turns for message in turn]
        return self._prompter.chat([*self._system, *earlier, {"role": "user", "content": question}])
