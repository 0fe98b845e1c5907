"""Says how an operator would run, or how a model generates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from bitlathe._backends import choice
from bitlathe._backends.choice import Explanation
from bitlathe._decoder.attach import Fused, is_fused_model
from bitlathe._decoder.plans import BACKBONES, PIECES
from bitlathe._families.builder import full_name
from bitlathe._families.guard import Declined
from bitlathe._families.registry import step_of


def explain(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernel `operator(*args, **kwargs)` would run on, without running it.

    For a model alone, it says whether each step is one call of a decoder, and if not, why.
    """
    if isinstance(operator, nn.Module) and not (args or kwargs):
        return _explain_model(operator)
    return choice.explain(operator, *args, **kwargs)


def _explain_model(model: nn.Module) -> Explanation:
    fused = [module for module in model.modules() if isinstance(module, Fused)]
    base = next((it for it in fused if is_fused_model(it)), None)
    if base is None:
        return _explain_pieces(model, fused)
    from bitlathe._decoder.forward import check_outputs

    try:
        check_outputs(base.config, {})
        decision = BACKBONES.get(base).decision
    except Declined as error:
        return Explanation("torch", "the model's own forward", {"decoder": str(error)})
    return Explanation(decision.backend, decision.kernel.name, decision.declined)


def _explain_pieces(model: Any, pieces: list[Fused]) -> Explanation:
    base = getattr(model, "base_model", model)
    if not any(step_of(type(module)) for module in model.modules()):
        declined = {"decoder": f"{full_name(type(base))} is not one of its families"}
    elif base is model:
        declined = {"decoder": "it takes a model with a head, such as a causal language model"}
    else:
        declined = {"decoder": "the model was not quantized or loaded by this release"}
    counts: Counter[str] = Counter()
    for piece in pieces:
        try:
            PIECES.get(piece)
            counts[type(piece).__name__] += 1
        except Declined as error:
            declined.setdefault(type(piece).__name__, str(error))
    fused = " and ".join(f"{count} fused {name}" for name, count in counts.items())
    return Explanation("torch", "the model's own forward" + (fused and f", with {fused}"), declined)
