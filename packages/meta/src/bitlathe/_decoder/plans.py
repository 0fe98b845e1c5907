"""The programs that stand in for a backbone's forward, or for that of a piece such as an MLP."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe._engine.context import context_of
from bitlathe._engine.plan import CHUNK, TRIAL_POSITIONS, Plan, Plans
from bitlathe._engine.pool import Pool
from bitlathe._engine.state import PagedState
from bitlathe._families import blocks
from bitlathe._families.builder import Builder
from bitlathe._families.guard import Guard
from bitlathe._families.registry import step_of
from bitlathe.nn._layers import float_class
from bitlathe_core import decoder as ops


class PiecePlan(Plan):
    def __init__(self, guard: Guard, module: nn.Module) -> None:
        builder = Builder(guard, module)
        self.width = builder.first_width
        x, out = builder.columns("x", self.width), builder.columns("out", self.width)
        blocks.check_functions(guard)
        blocks.describe(builder, module, x, out)
        super().__init__(builder, ops.Program(tuple(builder.operations), x, out))
        self.check_is_quantized()

        def both_ways(generator: torch.Generator) -> tuple[Tensor, Tensor]:
            x = _noise(self, self.width, generator)
            return self.apply(x), float_class(type(module)).forward(module, x)

        self.compare(both_ways)

    def apply(self, x: Tensor) -> Tensor:
        """x is a contiguous [..., width], with one row or more."""
        rows, outputs = x.view(-1, self.width), []
        for chunk in rows.split(CHUNK) if len(rows) > CHUNK else [rows]:
            step = ops.Step([ops.Sequence(len(chunk), len(chunk))], [0] * len(chunk))
            outputs.append(self.run(chunk, step).output)
        return (torch.cat(outputs) if outputs[1:] else outputs[0]).view_as(x)


class BackbonePlan(Plan):
    """From embeddings to hidden states, so that the embeddings and the head may have hooks."""

    def __init__(self, guard: Guard, model: Any) -> None:
        builder, step = Builder(guard, model), step_of(float_class(type(model)))
        assert step
        self.description = step(builder, model).describe()
        super().__init__(builder, self.description.program)
        self.check_is_quantized()
        self.shape = self.program.cache
        self.context = None if self.description.rotary.is_dynamic else context_of(model.config)
        self.compare(partial(self._both_ways, model))

    def new_states(self, count: int) -> list[PagedState]:
        pool = Pool(self.device)
        return [PagedState(self.shape, pool) for _ in range(count)]

    def join(self, embeddings: list[Tensor]) -> Tensor:
        """The program's [rows, width] input, from each of its [batch, tokens, ...] embeddings."""
        rows = [it.flatten(0, 1).flatten(1) for it in embeddings]
        if len(rows) == 1:
            return rows[0].contiguous()
        assert self.program.input
        x = rows[0].new_empty(len(rows[0]), self.program.input.width)
        for part, embedding in zip(rows, self.description.embeddings, strict=True):
            start = embedding.columns.start - self.program.input.start
            x[:, start : start + part.shape[1]] = part
        return x

    def step(
        self,
        x: Tensor,
        states: list[PagedState],
        positions: list[int],
        masks: list[Tensor | None],
        outputs: int,
        drafted: int = 0,
    ) -> Tensor:
        """The last `outputs` hidden states of each sequence. The states advance only at the end."""
        tokens, results, row = len(x) // len(states), [], 0
        try:
            for state in states:
                state.reserve(tokens, drafted)
        except MemoryError as error:
            raise MemoryError(f"{error}; use a shorter prompt or a smaller batch") from None
        rotations = self.description.rotary.rotations(max(positions) + 1)
        for chunk in _chunks(len(states), tokens, drafted):
            sequences = []
            for index, start, end in chunk:
                state, mask = states[index], masks[index]
                mask = None if mask is None else mask[: state.length + end]
                wanted = max(0, end - max(start, tokens - outputs))
                logged = drafted * (end == tokens)
                sequences.append(
                    state.sequence(end - start, wanted, 0, rotations, logged, mask, start)
                )
            rows = slice(row, row := row + sum([it.tokens for it in sequences]))
            part = x if rows.stop - rows.start == len(x) else x[rows]
            results.append(self.run(part, ops.Step(sequences, positions[rows])).output)
        for state in states:
            state.advance(tokens, drafted)
        return torch.cat(results) if results[1:] else results[0]

    def _both_ways(self, model: Any, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        places = [*TRIAL_POSITIONS]
        positions, embeddings = torch.tensor([places], device=self.device), {}
        for index, (argument, _, columns) in enumerate(self.description.embeddings):
            x = _noise(self, columns.width, generator)
            embeddings[argument] = (
                x.unflatten(2, (model.config.num_hidden_layers, -1)) if index else x
            )
        theirs = float_class(type(model)).forward(
            model,
            **embeddings,
            position_ids=positions,
            attention_mask=torch.ones_like(positions),
            use_cache=False,
        )
        x = self.join(list(embeddings.values()))
        return self.step(x, self.new_states(1), places, [None], len(places)), theirs[0]


def _noise(plan: Plan, width: int, generator: torch.Generator) -> Tensor:
    return (0.05 * torch.randn(1, len(TRIAL_POSITIONS), width, generator=generator)).to(
        plan.device, plan.dtype
    )


def _chunks(count: int, tokens: int, drafted: int) -> Iterator[list[tuple[int, int, int]]]:
    """Cuts the rows, in order, into calls. A part is a sequence, and a start and an end in it."""
    if tokens <= CHUNK:
        together = -(-count // -(-count // (CHUNK // tokens)))
        for first in range(0, count, together):
            yield [(index, 0, tokens) for index in range(first, min(first + together, count))]
        return
    settled = tokens - drafted  # a draft stays whole, after at least one other token
    starts = list(range(0, settled, -(-settled // -(-settled // CHUNK))))
    for index in range(count):
        yield from ([(index, *part)] for part in zip(starts, [*starts[1:], tokens], strict=True))


PIECES, BACKBONES = Plans(PiecePlan), Plans(BackbonePlan)
