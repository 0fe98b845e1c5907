"""An activation that AWQ has rescaled."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class ScaledActivation(nn.Module):
    """The next layer's inputs were multiplied by `scales` before its weight was rounded.

    Pickles name this class, so it keeps its name and its module.
    """

    def __init__(self, act: nn.Module, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.act = act
        self.scales = nn.Parameter(torch.ones(width, dtype=dtype), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.div(self.act(x), self.scales)
