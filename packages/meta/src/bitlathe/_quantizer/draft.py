"""Sampling calibration text from a quick quantization, which our CPU kernels run far faster."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from bitlathe._backends.choice import decide
from bitlathe._base.paging import release
from bitlathe._base.progress import track
from bitlathe._decoder.attach import attach, detach, unfused
from bitlathe._families.rescaling import undo_rescaling
from bitlathe._quantizer import sampling
from bitlathe._quantizer.plan import QuantizeOptions, Target, make_plan
from bitlathe._quantizer.running import evaluating
from bitlathe._weight.rounding import Scheme, round_weight
from bitlathe.nn._slots import Slot, replacing
from bitlathe.nn._tensor import QuantizedTensor
from bitlathe_core.contract import LinearCall
from bitlathe_core.format import FLOAT_DTYPES

_DRAFT = Scheme(6, 64)
LEAST_WEIGHTS = 10**7


def self_sample(
    model: nn.Module, targets: Sequence[Target], sequences: int = sampling.SEQUENCES
) -> list[Tensor]:
    """The model is left as it was."""
    if not _is_worth_drafting(targets):
        with evaluating(model):
            return sampling.sample(model, sequences)
    # A model's record of having rescaled its weights must be true of the draft, then of its own.
    undo_rescaling(model)
    heads = [target for target in make_plan(model, QuantizeOptions()).targets if target.is_head]
    layers = [target for target in targets if not target.is_head] + heads
    with ExitStack() as undo, evaluating(model, widen=False):
        changes = [change for it in track("Making a draft", layers) for change in _drafted(it)]
        with replacing(changes) as replaced:
            undo.push(replaced.pop_all())
        undo.callback(undo_rescaling, model)
        for module in unfused(model):
            undo.callback(detach, module)
        attach(model)
        return sampling.sample(model, sequences)


def _is_worth_drafting(targets: Sequence[Target]) -> bool:
    """A GPU's own float products are quick, and so is a model with few weights."""
    tensors = [target.slots[0].tensor for target in targets]
    if sum(tensor.numel() for tensor in tensors) < LEAST_WEIGHTS:
        return False
    if not all(tensor.is_cpu and tensor.dtype in FLOAT_DTYPES for tensor in tensors):
        return False
    info = _DRAFT.info(*tensors[0].shape[-2:])
    call = LinearCall(torch.device("cpu"), tensors[0].dtype, sampling.AT_ONCE, info, False)
    return not decide(call).kernel.fallback


def _drafted(target: Target) -> list[tuple[Slot, Tensor]]:
    slot, transposed = target.slots[0], target.transposed
    values = slot.tensor.mT if transposed else slot.tensor
    weight = round_weight(f"quantize: {slot.key}", values, _DRAFT.bits, _DRAFT.group_size)
    release(slot.tensor)
    tensor = QuantizedTensor._wrap(weight, values.dtype, transposed=transposed, exact=False)
    return [(slot, tensor._as_parameter()) for slot in target.slots]
