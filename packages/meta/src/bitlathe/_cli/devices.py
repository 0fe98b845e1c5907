"""The device that a command runs on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from bitlathe._backends.best_device import best_device
from bitlathe._base.devices import usable_device
from bitlathe._cli.output import note

if TYPE_CHECKING:
    from bitlathe._models.sources import ModelSource


def check_device(command: str, name: str | None) -> None:
    """Refuses a bad --device before anything is downloaded."""
    if name is not None:
        real_device(command, name)


def real_device(command: str, name: str | None, source: ModelSource | None = None) -> torch.device:
    """The device that --device stands for. `source` is the model that is to generate there."""
    if name is None:
        device, remark = best_device(source is not None and source.has_native_step)
        if remark:
            note(f"running on the CPU: {remark}")
        return device
    device = usable_device(command, name)
    if device.type == "meta":
        raise ValueError(
            f"{command}: the device 'meta' holds no values; name another, such as 'cpu'"
        )
    return device
