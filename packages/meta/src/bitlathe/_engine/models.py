"""Chooses how a model and its draft are run, and shares the cache's bytes between them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Literal

from torch import nn

from bitlathe._backends.choice import binding
from bitlathe._base.memory import free_bytes
from bitlathe._engine.changes import Fingerprint
from bitlathe._engine.context import context_of
from bitlathe._engine.fallback import TransformersRunner
from bitlathe._engine.native import ModelPlan, NativeRunner
from bitlathe._engine.plan import Plans
from bitlathe._engine.pool import Pool
from bitlathe._engine.runner import Runner
from bitlathe._engine.speculation.drafters import Drafter, drafter_for
from bitlathe._engine.speculation.speculator import Speculator
from bitlathe._families.guard import Declined

if TYPE_CHECKING:
    from transformers import PreTrainedModel

DEFAULT_CONTEXT = 32768
"""For a model that does not say."""
_SHARE_OF_FREE_MEMORY = 0.5


class Models:
    runner: Runner
    speculator: Speculator | None
    needs_hidden: bool
    """Whether a drafter reads the hidden states of every token."""
    _drafter: Drafter | None

    def __init__(
        self,
        model: PreTrainedModel,
        draft: PreTrainedModel | Literal["none"] | None,
        context: int | None,
        cache_size: int | None,
        cache_bits: int,
    ) -> None:
        longest = context_of(model.config)
        if context is not None and not 2 <= context <= (longest or context):
            raise ValueError(f"context must be from 2 to this model's {longest}, got {context}")
        if cache_bits not in (8, 16):
            raise ValueError(f"cache_bits must be 8 or 16, got {cache_bits!r}")
        if cache_size is not None and cache_size < 1:
            raise ValueError(f"cache_size must be 1 byte or more, got {cache_size}")
        if not (isinstance(draft, nn.Module) or draft in (None, "none")):
            raise ValueError(f'draft must be a model, "none" or None, got {draft!r}')
        self.model, self._draft, self._cache_bits = model, draft, cache_bits
        self.context = context or longest or DEFAULT_CONTEXT
        self._size = cache_size or int(_SHARE_OF_FREE_MEMORY * free_bytes(model.device))
        self._plans = Plans(partial(ModelPlan, cache_bits=cache_bits))
        self._fingerprint: Fingerprint | None = None
        self.load()

    def has_changed(self) -> bool:
        """The first call only looks, so that those who never ask pay nothing."""
        before, self._fingerprint = self._fingerprint, Fingerprint(self.model)
        return self.is_outdated() or bool(before and before.facts != self._fingerprint.facts)

    def is_outdated(self) -> bool:
        """Whether a program no longer describes its model, and so may point to freed memory."""
        if self._plan() != self._loaded or self._binding != binding():
            return True
        return self._drafter is not None and not self._drafter.guard.holds()

    def load(self) -> None:
        plan, device = self._plan(), self.model.device
        pool = Pool(device, self._size)
        draft = None if isinstance(self._draft, str) else self._draft
        drafter: Drafter | None = None
        speculator = None
        if isinstance(plan, str):
            for setting, is_set in (
                ("a draft", draft),
                ("a cache of 8 bits", self._cache_bits == 8),
            ):
                if is_set:
                    raise ValueError(f"{setting} needs a model with a native step, but {plan}")
            runner: Runner = TransformersRunner(self.model, pool, plan)
        else:
            runner = native = NativeRunner(plan, plan.description, pool)
            if draft is not None and not plan.is_independent:
                raise ValueError(f"a draft could change the answer on {plan.decision.backend}")
            if self._draft != "none" and plan.is_independent:
                drafter = drafter_for(self.model, native, draft)
                speculator = Speculator(native, drafter)
        if drafter:
            ours, theirs = (it.bytes_for(self.context) for it in (runner, drafter))
            pool.budget = self._size * ours // (ours + theirs)
            drafter.pool.budget = self._size - pool.budget
        self.runner, self.speculator, self.pool = runner, speculator, pool
        self.budget: int = pool.budget or 0
        self.needs_hidden = bool(drafter and drafter.needs_hidden)
        self._loaded, self._drafter, self._binding = plan, drafter, binding()

    def _plan(self) -> ModelPlan | str:
        try:
            return self._plans.get(self.model)
        except Declined as reason:
            return str(reason)
