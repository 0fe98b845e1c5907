"""The steps of `generate`, `chat` and `serve`, checked against the float twin."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bitlathe._backends.registry import registry
from bitlathe._base.extras import require_transformers
from bitlathe._engine.fallback import TransformersRunner
from bitlathe._engine.sampling import Floats, Sampling
from bitlathe._engine.scheduler import Scheduler
from bitlathe._engine.sequence import Request, Sequence, Token
from bitlathe._verify.twins import VOCABULARY, WIDTH, Twins, random_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("llama", {}),
    "experts": ("mixtral", {}),
    "two-level scales": ("llama", {"bits": 4, "group_size": 16, "scale_bits": 8}),
    "a table": ("llama", {"format": "gguf", "gguf_type": "IQ4_NL"}),
}
"""The type of each, and how it is quantized."""
_PROMPTS = 62, 4
"""The first one's answer crosses the edge of a page."""
_STEPS = 6


class _Script:
    """Makes an answer follow a text, which it also offers as a draft, and keeps the logits.

    The draft's third token is wrong, and has to be taken back.
    """

    def __init__(self, tokens: list[int], drafts: bool) -> None:
        self._tokens, self._drafts = tokens, drafts
        self.logits: list[Floats] = []

    def mask(self, logits: Floats) -> Floats:
        self.logits.append(logits.copy())
        allowed = np.arange(len(logits)) == self._tokens[len(self.logits) - 1]
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        pass

    def forced(self) -> list[int]:
        draft = self._tokens[len(self.logits) :] if self._drafts else []
        return [token ^ (index == 2) for index, token in enumerate(draft)]


def tiny_model(model_type: str, width: int = WIDTH, **sizes: int) -> PreTrainedModel:
    try:
        require_transformers()
    except ImportError as error:
        raise AssertionError(f"it could not run: {error}") from None
    from transformers import AutoConfig, AutoModelForCausalLM

    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        model_type,
        **{"vocab_size": VOCABULARY, "intermediate_size": 2 * width, **counts, **sizes},
        hidden_size=width,
        initializer_range=width**-0.5,
        # Each token takes all experts: with a choice, rounding could tip a near tie.
        num_local_experts=3,
        num_experts_per_tok=3,
    )
    model: PreTrainedModel = AutoModelForCausalLM.from_config(config)
    return model


def check(twins: Twins) -> None:
    """Two sequences at once, with drafts. If the backend promises it, each has its bits alone."""
    backend = registry().entries[twins.backend].backend
    scheduler = Scheduler(twins.quantized, cache_size=1 << 24)
    runner = scheduler.models.runner
    if backend and "decode" in backend.operations and isinstance(runner, TransformersRunner):
        raise AssertionError(f"it ran without its decoder: {runner.reason}")

    texts = [random_tokens(length + _STEPS) for length in _PROMPTS]
    together = _logits(scheduler, texts, drafts=True)
    expected = [twins.floats(text[None]).logits[0, -_STEPS - 1 : -1] for text in texts]
    twins.compare("the logits", together, torch.stack(expected))
    if backend and "decode" in backend.batch_invariant:
        alone = torch.cat([_logits(scheduler, [text], drafts=False) for text in texts])
        if not torch.equal(alone, together):
            raise AssertionError("a token's logits depend on what shares its step")
        (greedy,) = answer(scheduler, [Request(texts[1][:-_STEPS].tolist(), 1, Sampling(0))])
        if greedy.tokens != [int(together[1, 0].argmax())]:
            raise AssertionError("greedy decoding did not take the likeliest token")


def answer(scheduler: Scheduler, requests: list[Request]) -> list[Sequence]:
    def listen(token: Token | Exception) -> None:
        if isinstance(token, Exception):
            raise token

    sequences = [Sequence(request, listen) for request in requests]
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.is_busy:
        scheduler.step()
    return sequences


def _logits(scheduler: Scheduler, texts: list[Tensor], drafts: bool) -> Tensor:
    """Those that predict the last tokens of each text."""
    scripts = [_Script(text[-_STEPS:].tolist(), drafts) for text in texts]
    requests = [
        Request(
            text[:-_STEPS].tolist(), _STEPS, Sampling(0), constraint=script, cache_salt=str(drafts)
        )
        for text, script in zip(texts, scripts, strict=True)
    ]
    sequences = answer(scheduler, requests)
    if drafts and scheduler.models.speculator and not any(it.accepted_tokens for it in sequences):
        raise AssertionError("no draft was accepted")
    return torch.from_numpy(np.array([script.logits for script in scripts]))
