"""The `cutedsl` backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from bitlathe_core import require_package
from bitlathe_core.cache import cache_folder
from bitlathe_core.contract import Backend, Call, Kernel, LinearCall, Refusal
from bitlathe_core.errors import BackendAbsent
from bitlathe_core.overrides import Override
from bitlathe_cutedsl import _kernels, _overrides, _runtime
from bitlathe_cutedsl._gate import GATE


class CutedslBackend(Backend):
    contract = 1
    name = "cutedsl"
    devices = ("cuda",)
    operations = ("linear",)
    priority = 40

    def probe(self) -> None:
        GATE.check()
        if not torch.cuda.is_available():
            raise BackendAbsent("torch sees no cuda device")
        targets = [_runtime.target(device) for device in _devices()]
        if not any(isinstance(target, str) for target in targets):
            raise BackendAbsent(f"no GPU here will do: {_describe(targets)}")

    def select(self, call: Call) -> Kernel | Refusal:
        if isinstance(call, LinearCall):
            return _kernels.linear(call)
        return Refusal(f"it does not offer {call.operation}")

    def details(self) -> Mapping[str, str]:
        return {
            **{package: require_package(package) for package in GATE.packages},
            "targets": _describe([_runtime.target(device) for device in _devices()]),
            "compiled kernels": str(cache_folder() / self.name),
        }

    def overrides(self) -> Sequence[Override]:
        return [_overrides.int8_matmul(device.upper()) for device in self.devices]


def _devices() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _describe(targets: Sequence[str | Refusal]) -> str:
    return ", ".join(target if isinstance(target, str) else target.reason for target in targets)
