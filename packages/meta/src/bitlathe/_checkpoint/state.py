"""A model's tensors, as they are written to a file."""

from __future__ import annotations

from torch import Tensor, nn

from bitlathe._base.extras import is_pretrained
from bitlathe._checkpoint.pieces import Piece
from bitlathe.nn import _offload
from bitlathe.nn._slots import slots
from bitlathe.nn._state import to_tensors
from bitlathe.nn._tensor import QuantizedTensor


def unique_state(
    model: nn.Module, *, allow_meta: bool = False
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The model's tensors, each once and not yet unpacked, and the names that repeat one."""
    if any(hasattr(module, "_shard") for module in model.modules()):
        raise ValueError("save: this rank holds only a shard; save the model before sharding it")
    state = model.state_dict(keep_vars=True)
    if is_pretrained(model):  # it restores the ties that it declares, and no others
        declared: dict[str, str] = getattr(model, "all_tied_weights_keys", {})
        pairs = [(a, b) for a, b in declared.items() if a in state and b in state and a != b]
        tied = {name: source for name, source in pairs if state[name] is state[source]}
    else:
        first: dict[int, str] = {}
        sources = {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}
        tied = {name: source for name, source in sources.items() if name != source}
    for slot in slots(model):
        if slot.key in state and slot.key not in tied and _offload.is_offloaded(slot.module):
            state[slot.key] = _offload.fetch(slot.module, slot.attribute)
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"save: {name} must be a tensor, got a {type(tensor).__name__}")
        if tensor.is_meta and name not in tied and not allow_meta:
            raise ValueError(f"save: {name} is on the meta device, so it has no values to save")
    return {name: tensor for name, tensor in state.items() if name not in tied}, tied


def stored_piece(name: str, tensor: Tensor) -> Piece:
    """One of a model's tensors in our own format."""
    if isinstance(tensor, QuantizedTensor):
        return Piece(tensor.quantized.nbytes, lambda: to_tensors(name, tensor))
    return Piece(tensor.nbytes, lambda: {name: tensor})
