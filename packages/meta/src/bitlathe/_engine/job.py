"""The scheduler's record of a sequence."""

from __future__ import annotations

import numpy as np

from bitlathe._engine.prefixes import Tokens
from bitlathe._engine.runner import State
from bitlathe._engine.sequence import Sequence


class Job:
    state: State
    """Only while it runs. `state.length` counts its computed tokens."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence, self.request = sequence, sequence.request
        self.tokens = list(self.request.prompt)
        """The prompt and the answer so far."""
        self.prompt: Tokens = np.array(self.tokens, np.int64).clip(-1, 1 << 30).astype(np.int32)
        self.snapshots: set[int] = set()
        """The lengths at which its state is to be kept for other prompts."""
        self.has_run = False
        self.is_suspect = False
        """Whether it was in a step that failed, and has yet to get as far alone."""

    def all_tokens(self) -> Tokens:
        return np.array(self.tokens, np.int32) if self.sequence.tokens else self.prompt

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.state.length

    @property
    def unscored(self) -> int | None:
        """The first position whose logits are wanted for the prompt's logprobs, if any are."""
        scored = len(self.sequence.prompt_logprobs)
        is_wanted = self.request.prompt_logprobs is not None and scored + 1 < len(self.prompt)
        return scored if is_wanted else None

    @property
    def reusable(self) -> int:
        """How many tokens may come from another's state: those whose logits nobody needs."""
        return len(self.tokens) - 1 if self.unscored is None else self.unscored
