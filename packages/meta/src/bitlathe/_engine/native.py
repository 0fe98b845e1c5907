"""Steps a model in one native call, from tokens to logits."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe._backends.registry import registry
from bitlathe._engine.plan import CHUNK, TRIAL_POSITIONS, Plan
from bitlathe._engine.pool import Pool
from bitlathe._engine.runner import Output, Span, fetch
from bitlathe._engine.state import PagedState, bytes_for
from bitlathe._families.builder import Builder, full_name
from bitlathe._families.guard import Declined, Guard
from bitlathe._families.registry import class_path, family_of_class
from bitlathe._families.transformer import Description, Transformer
from bitlathe.nn._layers import float_class
from bitlathe_core import decoder as ops

_BACKBONE_PATHS = (("model",), ("model", "language_model"), ("model", "text_model"))


class ModelPlan(Plan):
    """Of a whole language model. Raises Declined if it has to run its own forward."""

    def __init__(self, guard: Guard, model: nn.Module, cache_bits: int = 16) -> None:
        root, step = open_model(guard, model)
        self.description = step.describe(root)
        if self.description.rotary.is_dynamic:
            raise Declined("its RoPE has other frequencies for every length")
        super().__init__(step.builder, self.description.program)
        self.check_is_quantized()
        self.compare(partial(self._both_ways, model))
        if cache_bits == 8:
            program = replace(self.program, cache=replace(self.program.cache, dtype=torch.int8))
            self.description = self.description._replace(program=program)
            super().__init__(step.builder, program)
        backend = registry().entries[self.decision.backend].backend
        self.is_independent = bool(backend and "decode" in backend.batch_invariant)
        """Whether a token's logits are the same bits whatever shares its step."""

    def _both_ways(self, model: nn.Module, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        # The last tokens of a vocabulary stand for images, which some models treat apart.
        places, count = [*TRIAL_POSITIONS], len(TRIAL_POSITIONS)
        ids = torch.randint((self.program.embeddings or 2) // 2, (1, count), generator=generator)
        positions = torch.tensor([places], device=self.device)
        theirs = model(
            input_ids=ids.to(self.device),
            position_ids=positions,
            attention_mask=torch.ones_like(positions),
            use_cache=False,
        ).logits
        state = PagedState(self.program.cache, Pool(self.device))
        state.reserve(count)
        sequence = state.sequence(
            count, count, count, self.description.rotary.rotations(places[-1] + 1)
        )
        ours = self.run(None, ops.Step([sequence], places, ids[0].tolist())).logits
        assert ours is not None
        return ours, theirs


def open_model(guard: Guard, model: nn.Module) -> tuple[nn.Module, Transformer]:
    """The module that holds the head, and the describer of the backbone under it."""
    root: Any = model
    if isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ())):
        guard.no_hooks(model)
        if any(it.is_prompt_learning for it in root.peft_config.values()):
            raise Declined("its adapter adds tokens of its own")
        root = guard.child(guard.replaced(model, "base_model"), "model")
    guard.no_hooks(root)
    kind = float_class(type(root))
    for path in _BACKBONE_PATHS:
        family = family_of_class(float_class(type(_at(root, path))))
        if family is None or family.step is None:
            continue
        own = f"{family.backbone.partition('.')[0]}.{family.causal_lm}"
        if class_path(kind) not in (own, *family.wrappers):
            break
        guard.own_methods(root)
        backbone = root
        for name in path:
            backbone = guard.replaced(backbone, name)
        return root, family.step(Builder(guard, backbone), backbone)
    raise Declined(f"{full_name(kind)} is not one of its families")


def _at(module: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        module = getattr(module, name, None)
    return module


class NativeRunner:
    reads_chunks = True

    def __init__(self, plan: Plan, description: Description, pool: Pool) -> None:
        self.plan, self.description, self.pool = plan, description, pool
        self.shape, self.vocabulary = plan.program.cache, plan.program.embeddings
        windows = [window for window in self.shape.windows if window]
        self._slides, self.is_remote = bool(windows), plan.decision.backend != "cpu"
        self.forgets_after = 0 if self.shape.recurrent_bytes else min(windows, default=math.inf)
        rotary = description.rotary
        self.short_length = rotary.short_length or math.inf
        lengths = 1, (rotary.short_length or 0) + 1
        self.rotations = [rotary.rotations(length) for length in lengths]
        """For short texts, and for long ones."""

    def new_state(self, prompt_length: int = 0) -> PagedState:
        return PagedState(self.shape, self.pool, in_place=True)

    def bytes_for(self, tokens: int, drafted: int = 0) -> int:
        return bytes_for(self.shape, tokens, CHUNK) + drafted * self.shape.log_bytes

    def run(
        self,
        spans: list[Span],
        hidden: Tensor | None = None,
        vocabulary: int | None = None,
        *,
        greedy: bool = False,
    ) -> Output:
        """`hidden` is the input of a program that has one, and `vocabulary` cuts the head short."""
        sequences, ids = [], []
        positions: list[int] = []
        for state, tokens, logits, drafted, outputs in spans:
            rotations, count = self.rotations[state.is_long], len(tokens)
            sequences.append(
                state.sequence(count, max(logits, outputs), logits, rotations, drafted)
            )
            positions += range(state.length, state.length + count)
            ids += tokens
        result = self.plan.run(hidden, ops.Step(sequences, positions, ids, vocabulary))
        for span in spans:
            span.state.advance(len(span.tokens), span.drafted)
            if self._slides:
                span.state.forget_beyond_windows()
        assert result.logits is not None
        return Output(fetch(result.logits, greedy), result.output)
