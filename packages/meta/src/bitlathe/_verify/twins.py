"""A tiny random language model, quantized on the device, and its float twin on the CPU."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitlathe._backends.choice import explain, use
from bitlathe._backends.registry import registry
from bitlathe._models.quantizing import dequantize, quantize
from bitlathe._operators.linear import linear
from bitlathe._verify.checks import Refused

VOCABULARY, WIDTH = 96, 64

Past = tuple[Tensor, Tensor]


class TinyModel(nn.Module):
    """One block of attention and a gated MLP. It needs no transformers."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.gate_up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down: nn.Module = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        for layer in (self.qkv, self.gate_up, self.down):
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)

    def forward(self, tokens: Tensor, past: Past | None = None) -> tuple[Tensor, Past]:
        """The tokens see each other and the past."""
        x = self.embedding(tokens)
        queries, keys, values = self.qkv(x).chunk(3, -1)
        if past is not None:
            keys, values = torch.cat([past[0], keys]), torch.cat([past[1], values])
        x = x + (queries @ keys.T * WIDTH**-0.5).softmax(-1) @ values
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.head(x + self.down(gate.sigmoid() * up)), (keys, values)


class Twins(NamedTuple):
    quantized: Any
    floats: Any
    backend: str
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(
        cls,
        model: nn.Module,
        backend: str,
        device: torch.device,
        dtype: torch.dtype,
        **settings: Any,
    ) -> Twins:
        with use("reference"):
            quantize(model.eval(), **settings or {"bits": 4, "group_size": 32})
            floats = copy.deepcopy(model)
            dequantize(floats)
        model.to(device, dtype)
        weight = next(it.weight for it in model.modules() if isinstance(it, nn.Linear))
        x = torch.empty(1, weight.shape[1], dtype=dtype, device=device)
        choice = explain(linear, x, weight)
        if choice.backend != backend:
            reason = choice.declined[backend]
            raise AssertionError(reason) if registry().entries[backend].failure else Refused(reason)
        return cls(model, floats, backend, device, dtype)

    def compare(self, what: str, got: Tensor, expected: Tensor) -> None:
        """A product may round float32 to 8 bits, which is about as coarse as bfloat16."""
        error = float((got.detach().cpu().float() - expected.detach()).norm() / expected.norm())
        if not error <= 0.04:
            raise AssertionError(f"{what} are {error:.1%} away from the float twin's")


def random_tokens(count: int) -> Tensor:
    return torch.randint(VOCABULARY, (count,))
