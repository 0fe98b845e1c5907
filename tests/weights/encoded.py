"""Weights of format 2, written as the manual says, each with its values in float64."""

import numpy as np
import torch
from weights.oracle import bit_stream

from bitlathe.nn._state import Header, from_tensors

FP4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
QUANTILES = torch.distributions.Normal(0, 1).icdf(torch.linspace(0.03, 0.97, 16)).tolist()
KINDS = {  # bits, table, zero point, groups in a block
    "symmetric": (4, None, 8, 0),
    "fp4": (4, FP4, 0, 0),
    "two-level": (5, None, None, 2),
    "two-level table": (4, IQ4, 0, 4),
    "quantiles": (4, QUANTILES, None, 0),
}


def encoded_tensors(kind, shape, name="w", group=16):
    """The tensors of a state dict, and the values."""
    bits, table, zero, block_groups = KINDS[kind]
    *leading, k = shape
    q = torch.randint(2**bits, shape, dtype=torch.uint8)
    groups, size = -(-k // group), max(map(abs, table or [2**bits]))

    def factors(unit):
        if not block_groups:
            floats = (torch.randn(*leading, groups) * unit).half()
            return floats, floats.double()
        multiples = torch.randint(-128, 128, (*leading, groups), dtype=torch.int8)
        shared = (torch.randn(*leading, -(-groups // block_groups)) * unit / 64).half()
        stored = np.concatenate([multiples.numpy().view("u1"), shared.numpy().view("u1")], -1)
        each = multiples * shared.double()[..., torch.arange(groups) // block_groups]
        return torch.from_numpy(stored), each

    (stored_scales, scales), (stored_offsets, offsets) = factors(0.2 / size), factors(0.1)
    if zero is not None:
        stored_offsets, offsets = stored_offsets[..., :0].clone(), -zero * scales
    levels = q.double() if table is None else torch.tensor(table).float().double()[q.long()]
    column = torch.arange(k) // group
    entries = torch.tensor(table or []).float().double().view(torch.int64).tolist()
    experts, zero = sum(leading[:-1]), -1 if zero is None else zero
    header = [2, bits, group, leading[-1], k, experts, 0, 0, zero, block_groups, *entries]
    tensors = {
        name: torch.tensor(header),
        f"{name}.codes": bit_stream(q, bits),
        f"{name}.scales": stored_scales,
        f"{name}.offsets": stored_offsets,
    }
    return tensors, scales[..., column] * levels + offsets[..., column]


def encoded_weight(kind, shape):
    tensors, values = encoded_tensors(kind, shape)
    return from_tensors("w", Header.read("w", tensors["w"]), tensors), values


def encode(model):
    """Gives a quantized model's weights each kind in turn, through its state dict."""
    state, kinds = model.state_dict(), {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        if hasattr(tensor, "quantized"):
            fitting = [kind for kind, (bits, *_) in KINDS.items() if bits == tensor.bits]
            kind = fitting[len(kinds) % len(fitting)]
            made, _ = encoded_tensors(kind, tensor.quantized.shape, "", tensor.group_size)
            state |= {name + key: it for key, it in kinds.setdefault(id(tensor), made).items()}
    model.load_state_dict(state)
    return model
