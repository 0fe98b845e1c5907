"""Guesses that a text goes on as it did the last time that it ended the same way."""

from __future__ import annotations

from bisect import bisect_right

from bitlathe._engine.speculation.acceptance import Acceptance

_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 32)
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.72, 0.85, 0.92, 0.97)
"""How often a match of each of those lengths goes on."""
_LEAST_CHANCE = 0.05
_GAP = chr(0x10FFFF)
_LEAD_IN = 6


class Lookup:
    """Searches one sequence's own prompt, prediction and answer, and never another's.

    The tokens are held as the characters of a string, whose search is fast.
    """

    def __init__(self, prompt: list[int], prediction: list[int]) -> None:
        # The prompt's end before the prediction makes that the match from which the answer starts.
        predicted = _text(prompt[-_LEAD_IN:] + prediction) if prediction else ""
        self._text = predicted + _GAP + _text(prompt)
        self._read = len(prompt)
        self._kinds = [Acceptance(prior) for prior in _PRIORS]
        self._next = self._length = 0
        """Where the longest match goes on, and its length."""
        self._search()

    def guess(self, tokens: list[int], most: int) -> list[tuple[int, float]]:
        """What may follow the tokens, each with its chance if those before it are right."""
        for token in tokens[self._read :]:
            self._append(_text([token]))
        self._read = len(tokens)
        guesses: list[tuple[int, float]] = []
        text, at, chance = self._text, self._next, 1.0
        while self._length and len(guesses) < most:
            # A match that runs into the end of the text goes on with the guesses themselves.
            letter = text[at] if at < len(text) else chr(guesses[at - len(text)][0])
            own = self._kind(self._length + len(guesses)).chance
            if letter == _GAP or (chance := chance * own) < _LEAST_CHANCE:
                break
            guesses.append((ord(letter), own))
            at += 1
        return guesses

    def _kind(self, length: int) -> Acceptance:
        return self._kinds[bisect_right(_LENGTHS, length) - 1]

    def _append(self, letter: str) -> None:
        """Every token tests the guess that preceded it, whether or not that was drafted."""
        goes_on = self._length > 0 and self._text[self._next] == letter
        if self._length:
            self._kind(self._length).count(goes_on)
        self._text += letter
        if goes_on:
            self._next, self._length = self._next + 1, self._length + 1
        else:
            self._search()

    def _search(self) -> None:
        text, self._next, self._length = self._text, 0, 0
        for length in _LENGTHS:
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                return
            self._next, self._length = start + length, length


def _text(tokens: list[int]) -> str:
    return "".join([chr(token) if 0 <= token < 0x10FFFF else _GAP for token in tokens])
