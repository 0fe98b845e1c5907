"""The calls that a worker process answers. Only these touch a device or a vendor's library."""

from __future__ import annotations

import os
import platform
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bitlathe._backends.hints import HINTS
from bitlathe._backends.registry import Entry, describe_error, registry
from bitlathe._base.devices import usable_device
from bitlathe._base.version import installed_version
from bitlathe._doctor import describe_backend
from bitlathe._engine.plan import SWITCH as DECODER_SWITCH
from bitlathe._verify import kernels, models, race
from bitlathe._verify.checks import RACE, Check, NotApplicable, Refused, Result


class _Subject(NamedTuple):
    entry: Entry
    device: torch.device
    checks: list[Check]
    threads: int
    """torch's own number, which the race gets back."""


_subject: _Subject


def survey(name: str | None) -> dict[str, Any]:
    """The device, and the backends that are meant for it. It starts none of them."""
    # Not only one that a backend is ready for: a backend that fails must not lead to the CPU.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = usable_device("verify", (accelerator or "cpu") if name is None else name)
    entries = [
        entry
        for entry in registry().entries.values()
        if entry.name != "reference" and (entry.serves(device) or _did_not_load(entry))
    ]
    return {"device": str(device), "backends": [entry.name for entry in entries]}


def _did_not_load(entry: Entry) -> bool:
    """One of ours that no device needs, whose own list of devices is therefore unknown."""
    is_broken = entry.failure is not None and entry.failure.state == "broken"
    return is_broken and entry.name in HINTS and not HINTS[entry.name].devices


def machine() -> dict[str, Any]:
    packages = "bitlathe", "bitlathe-core", "transformers", "numpy"
    return {
        "versions": {
            **{name: installed_version(name) for name in packages},
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "system": {
            "os": platform.system(),
            "release": platform.mac_ver()[0] or platform.release().partition("-")[0],
            "processor": platform.machine(),
            "threads": torch.get_num_threads(),
        },
    }


def start(name: str, device_name: str, shrink: int, workers: int) -> dict[str, Any]:
    """Starts one backend, and returns what `doctor` says of it, and the names of its checks."""
    global _subject
    os.environ["BITLATHE_BACKEND"] = name
    os.environ.pop(DECODER_SWITCH, None)
    warnings.simplefilter("ignore")  # the checks ask which backend ran
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, max(2, threads // workers)))
    device, entry = torch.device(device_name), registry().entries[name]
    if device.index is not None and device.type != "mps":
        torch.get_device_module(device).set_device(device)
    entry.start(device)
    status = entry.status()

    checks: list[Check] = []
    if entry.backend is not None and entry.probed:  # after a failed self-test, they say more
        checks += kernels.checks(entry.backend, device, shrink)
        if status.state == "ready" and "linear" in entry.backend.operations:
            checks += [*models.checks(name, device, shrink), *race.checks(name, device, shrink)]
    _subject = _Subject(entry, device, checks, threads)
    return describe_backend(entry, status) | {"checks": [check[:2] for check in checks]}


def run(index: int) -> Result:
    check, began = _subject.checks[index], time.perf_counter()
    if check.section == RACE:
        torch.set_num_threads(_subject.threads)
    known = set(_subject.entry.variants)
    try:
        result = Result("passed", figures=check.run())
    except Refused as refusal:
        result = Result("refused", str(refusal))
    except NotApplicable as reason:
        result = Result("not run", str(reason))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f" (in {Path(place.filename).name}, line {place.lineno})"
        is_verdict = isinstance(error, AssertionError) and error.args
        result = Result("failed", str(error) if is_verdict else describe_error(error) + where)
    # Another backend takes over from a variant that fails, and would hide it.
    for variant, verdict in _subject.entry.variants.items():
        if verdict and variant not in known:
            result = Result("failed", verdict.reason)
    return result._replace(seconds=time.perf_counter() - began)


def touch_device() -> None:
    """Raises if an earlier fault has left the device unusable in this process."""
    torch.ones(1, device=_subject.device).cpu()
