"""The device to run on when the user names none."""

from __future__ import annotations

import shutil
from typing import NamedTuple

import torch

from bitlathe._backends.hints import HINTS
from bitlathe._backends.registry import registry


class Best(NamedTuple):
    device: torch.device
    remark: str = ""
    """Why an accelerator that is there was passed over."""


def best_device(has_native_step: bool = False) -> Best:
    """torch's accelerator, if a backend of its own is ready for it; otherwise the CPU."""
    cpu, accelerator = torch.device("cpu"), torch.accelerator.current_accelerator(True)
    if accelerator is None:
        if torch.version.cuda or not shutil.which("nvidia-smi"):
            return Best(cpu)
        return Best(
            cpu,
            "NVIDIA's driver is installed, but this torch was built without CUDA; install a CUDA "
            f"build from pytorch.org, and run: {HINTS['cuda'].install}",
        )
    if accelerator.type == "mps" and has_native_step:
        # Metal has no decoder, and Python alone takes longer over a token than the CPU's does.
        return Best(cpu, "it has a native step for this family, and `--device mps` has none")

    reasons = []
    for entry in registry().entries.values():
        backend = entry.backend
        if entry.serves(accelerator) and (
            not backend or (backend.automatic and backend.priority > 0)
        ):
            if (status := entry.status()).state == "ready":
                return Best(torch.empty(0, device=accelerator).device)
            if entry.name in HINTS and status.state != "disabled" and not torch.version.hip:
                reasons.append(f"the {entry.name} backend is {status.state}: {status.reason}")
    return Best(cpu, f"torch sees a {accelerator.type} device, but {reasons[0]}" if reasons else "")
