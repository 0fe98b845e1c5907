"""A model's scheduler with its vocabulary. The commands, the server and `Engine` all run on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bitlathe._chat.answers import Piece
from bitlathe._chat.detokenizing import Vocabulary
from bitlathe._chat.generation import Generation
from bitlathe._chat.grammars import GrammarConstraint, Grammars
from bitlathe._chat.planning import Plan, Planner
from bitlathe._chat.reading import ReasoningBudget
from bitlathe._engine.sampling import Sampling
from bitlathe._engine.scheduler import Scheduler
from bitlathe._engine.sequence import Constraint, Request, Token

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TextEngine:
    """`settings` are those of `Scheduler`."""

    def __init__(self, model: PreTrainedModel, planner: Planner, **settings: Any) -> None:
        prompter = planner.prompter
        self.model, self.planner = model, planner
        configs = model.generation_config, model.config, model.config.get_text_config(decoder=True)
        self.vocabulary = Vocabulary(prompter.tokenizer, *configs)
        self.scheduler = Scheduler(model, context=prompter.context, **settings)
        self.grammars = Grammars(
            prompter.tokenizer, prompter.vocabulary, self.vocabulary.ends, planner.marks
        )

    def prepare(
        self,
        plan: Plan,
        choice: int = 0,
        notify: Callable[[Token | Exception], object] | None = None,
    ) -> Generation:
        """Any thread may call it. `choice` tells apart several answers from one seed."""
        options = plan.options
        sampling = Sampling.for_model(self.model.generation_config, **options.sampling)
        constraint: Constraint | None = None
        if plan.grammar is not None:
            constraint = GrammarConstraint(self.grammars.compile(plan.grammar))
        if plan.reasoning_budget is not None and plan.reasoning_budget < plan.max_tokens:
            constraint = ReasoningBudget(plan, self.vocabulary, constraint)
        request = Request(
            plan.prompt,
            plan.max_tokens,
            sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + choice),
            {*options.stop_tokens, *(() if options.ignores_end else self.vocabulary.ends)},
            options.top_logprobs,
            options.prompt_logprobs,
            constraint,
            plan.prediction,
            options.cache_salt,
            options.cache_name,
        )
        return Generation(plan, request, self.vocabulary, notify)

    def run(
        self, generation: Generation, is_stopped: Callable[[], bool] = lambda: False
    ) -> Iterator[Piece]:
        """One answer, for a caller that has the scheduler to itself."""
        self.scheduler.add(generation.sequence)
        try:
            while not (generation.answer.finish or is_stopped()):
                self.scheduler.step()
                yield from generation.read()
        finally:
            generation.cancel()
