"""The steps of `generate`, `chat` and `serve`, checked against the float twin."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from bitlathe._backends.registry import registry
from bitlathe._base.extras import require_transformers
from bitlathe._decoder.explain import explain
from bitlathe._engine.sampling import Floats, Sampling
from bitlathe._engine.scheduler import Scheduler
from bitlathe._engine.sequence import Request, Sequence, Token
from bitlathe._verify.checks import NotApplicable
from bitlathe._verify.twins import VOCABULARY, WIDTH, Twins, random_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODELS = "llama", "mixtral"
_PROMPTS = 62, 4
"""The first one's answer crosses the edge of a page."""
_STEPS = 5


class _Script:
    """Makes an answer follow a text, which it also offers as a draft, and keeps the logits."""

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
        return self._tokens[len(self.logits) :] if self._drafts else []


def tiny_model(model_type: str) -> nn.Module:
    try:
        require_transformers()
    except ImportError:
        raise NotApplicable("it needs the `models` extra") from None
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        model_type,
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=WIDTH**-0.5,
        # Each token takes all experts: with a choice, rounding could tip a near tie.
        num_local_experts=3,
        num_experts_per_tok=3,
    )
    model: nn.Module = AutoModelForCausalLM.from_config(config)
    return model


def check(twins: Twins) -> None:
    """Two sequences at once, with drafts. If the backend promises it, each has its bits alone."""
    model, backend = twins.quantized, registry().entries[twins.backend].backend
    texts = [random_tokens(length + _STEPS) for length in _PROMPTS]
    together = _logits(model, texts, drafts=True)
    expected = [twins.floats(text[None]).logits[0, -_STEPS - 1 : -1] for text in texts]
    twins.compare("the logits", together, torch.stack(expected))

    if backend and "decode" in backend.operations:
        if (how := explain(model)).backend != twins.backend:
            raise AssertionError(f"it ran without its decoder: {how}")
        if "decode" in backend.batch_invariant:
            alone = torch.cat([_logits(model, [text], drafts=False) for text in texts])
            if not torch.equal(alone, together):
                raise AssertionError("a token's logits depend on what shares its step")


def _logits(model: PreTrainedModel, texts: list[Tensor], drafts: bool) -> Tensor:
    """Those that predict the last tokens of each text."""

    def listen(token: Token | Exception) -> None:
        if isinstance(token, Exception):
            raise token

    scheduler = Scheduler(model, cache_size=1 << 24, draft=None if drafts else "none")
    scripts = [_Script(text[-_STEPS:].tolist(), drafts) for text in texts]
    for text, script in zip(texts, scripts, strict=True):
        request = Request(text[:-_STEPS].tolist(), _STEPS, Sampling(0), constraint=script)
        scheduler.add(Sequence(request, listen))
    while scheduler.is_busy:
        scheduler.step()
    return torch.from_numpy(np.array([script.logits for script in scripts]))
