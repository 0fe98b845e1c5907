"""Finds the installed backends, and starts each one when it is first needed."""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import torch

from bitlathe._backends.hints import HINTS
from bitlathe._backends.reference import ReferenceBackend
from bitlathe._base.devices import is_capturing, is_present
from bitlathe._base.modes import is_tracing, run_without_modes
from bitlathe._base.version import mismatch
from bitlathe_core.contract import CONTRACT_VERSION, Backend, Call, Kernel, Refusal
from bitlathe_core.errors import BackendAbsent, NoBackendError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "bitlathe.backends"

State = Literal["ready", "absent", "broken", "disabled"]


@dataclass(frozen=True)
class Status:
    """How a backend stands on this machine."""

    name: str
    state: State
    reason: str
    """Why it is not ready. Empty when it is."""


Status.__module__ = "bitlathe._registry"  # the path in pickles


class Entry:
    """One backend name, and what has been learnt about it. A failure is final."""

    def __init__(self, name: str, source: str = "") -> None:
        self.name = name
        self.source = source
        """The package that provides it, with its version. Empty if none does."""
        self.backend: Backend | None = None
        self.failure: Status | None = None
        self.error: BaseException | None = None
        self.probed = False
        self.tested: dict[str, int] = {}
        """For each device type on which it passed its self-test, how many calls that took."""
        self.variants: dict[Hashable, Refusal | None] = {}
        """Each variant of a kernel that has been tested, with its refusal if it failed."""
        self.is_testing = False
        self._lock = threading.RLock()

    def fail(self, state: State, reason: str, error: BaseException | None = None) -> Entry:
        self.failure, self.error = Status(self.name, state, reason), error
        log(f"{self.name} is {state}: {reason}")
        return self

    def serves(self, device: torch.device) -> bool:
        """Whether it is meant for this device. One that did not load may be meant for any."""
        if self.backend is not None:
            return self.name == ReferenceBackend.name or device.type in self.backend.devices
        return self.name not in HINTS or device.type in HINTS[self.name].devices

    def must_wait(self) -> bool:
        """Whether starting it now would be recorded by a tracer, or break a graph capture."""
        devices = self.backend.devices if self.backend else ()
        return is_tracing() or any(map(is_capturing, devices))

    def start(self, device: torch.device) -> bool:
        """Probes and self-tests the backend, once. Returns false if that has to wait."""
        if self.failure or self.name == ReferenceBackend.name or device.type in self.tested:
            return True
        if self.must_wait():
            return False
        with self._lock:
            if self.is_testing:  # its own self-test led back here, through an override
                return False
            self._start(device)
        return True

    def checked(self, call: Call, kernel: Kernel, experts: bool = False) -> Kernel | Refusal:
        """The kernel, unless this variant of it fails the test that it gets when first chosen.

        `experts` asks about its `run_experts`. No test can run during tracing or graph capture,
        so there a new variant is trusted.
        """
        from bitlathe._backends.self_test import check_variant, variant_of

        backend, traits = self.backend, variant_of(call, kernel)
        if backend is None or traits is None or self.name == ReferenceBackend.name:
            return kernel
        variant = traits, experts
        if variant not in self.variants and not self.must_wait():
            with self._lock:
                # A test may lead back here, through an override.
                if variant not in self.variants and not self.is_testing:
                    test = partial(check_variant, backend, call, kernel, experts)
                    self.variants[variant] = self._test(test)
        return self.variants.get(variant) or kernel

    def tried(self, test: Callable[[], None]) -> Refusal | None:
        """Runs a test whose verdict is the caller's to keep."""
        with self._lock:
            return self._test(test)

    def _test(self, test: Callable[[], None]) -> Refusal | None:
        self.is_testing = True
        try:
            run_without_modes(test)
        except (MemoryError, torch.OutOfMemoryError):
            raise  # it says nothing about the kernel, so the next call tries again
        except Exception as error:
            reason = f"this variant failed its self-test: {describe_error(error)}"
            log(f"{self.name}: {reason}")
            return Refusal(reason)
        finally:
            self.is_testing = False
        return None

    def status(self) -> Status:
        """Starts the backend on each of its devices that is present, and says how that went."""
        if self.backend is not None and self.name != ReferenceBackend.name:
            with self._lock:
                self._start(None)
                present = [kind for kind in self.backend.devices if is_present(kind)]
                for kind in present:
                    self._start(torch.device(kind))
                if not present and not self.tested and not self.failure:
                    devices = " or ".join(self.backend.devices)
                    return Status(self.name, "absent", f"torch sees no {devices} device")
        return self.failure or Status(self.name, "ready", "")

    def _start(self, device: torch.device | None) -> None:
        from bitlathe._backends.self_test import self_test
        from bitlathe_core import LibraryNotFound

        backend = self.backend
        if backend is None or self.failure or self.is_testing:
            return
        step, began = "its probe", time.perf_counter()
        self.is_testing = True
        try:
            if not self.probed:
                log(f"probing {self.name}")
                run_without_modes(backend.probe)
                self.probed = True
            if device is not None and device.type not in self.tested:
                step = f"its self-test on {device}"
                self.tested[device.type] = run_without_modes(lambda: self_test(backend, device))
                log(f"{self.name} is ready on {device} in {time.perf_counter() - began:.3f} s")
        except BackendAbsent as error:
            self.fail("absent", str(error), error)
        except LibraryNotFound as error:
            self.fail("absent" if error.absent else "broken", str(error), error)
        except (Exception, SystemExit) as error:
            self.fail("broken", f"{step} failed: {describe_error(error)}", error)
        finally:
            self.is_testing = False


class Registry:
    """The backends and the environment's settings, as they were at first use."""

    def __init__(self) -> None:
        self.preferred = os.environ.get("BITLATHE_BACKEND", "").strip() or None
        listed = os.environ.get("BITLATHE_DISABLE", "").split(",")
        disabled = [name.strip() for name in listed if name.strip()]
        self.problems: list[str] = []
        """What is amiss outside any one backend."""
        found = _discover(_entry_points(self.problems), disabled)
        self.entries = {entry.name: entry for entry in sorted(found, key=_rank)}
        """From the highest priority to the lowest."""
        named = [("BITLATHE_BACKEND", self.preferred)]
        named += [("BITLATHE_DISABLE", name) for name in disabled]
        self.problems += [
            f"{variable} has a name that is ignored: {self.unknown(name)}"
            for variable, name in named
            if name and name not in self.entries
        ]

    def unknown(self, name: str) -> str:
        return f"no backend is named {name!r}; the names are {', '.join(self.entries)}"


_registry: Registry | None = None
_registry_lock = threading.RLock()


def registry() -> Registry:
    global _registry
    with _registry_lock:
        if _registry is None:
            _registry = run_without_modes(Registry)
            for problem in _registry.problems:
                warnings.warn(problem, stacklevel=1)
        return _registry


def ready_backend(name: str) -> Backend:
    """The backend of that name, probed and self-tested, or NoBackendError with the reason."""
    if not isinstance(name, str):
        raise TypeError(f"a backend's name must be a str, such as 'reference'; got {name!r}")
    entry = registry().entries.get(name)
    if entry is None:
        raise NoBackendError(registry().unknown(name))
    status = entry.status()
    if entry.backend is None or status.state != "ready":
        raise NoBackendError(
            f"backend {name!r} is {status.state}: {status.reason}"
        ) from entry.error
    return entry.backend


def log(message: str) -> None:
    if os.environ.get("BITLATHE_VERBOSE", "").lower() not in ("", "0", "false", "no", "off"):
        print(f"bitlathe: {message}", file=sys.stderr)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _rank(entry: Entry) -> tuple[bool, float, str]:
    # One that did not load goes first, so that every explanation it may bear on mentions it.
    priority = entry.backend.priority if entry.backend else float("inf")
    return entry.name == ReferenceBackend.name, -priority, entry.name


def _entry_points(problems: list[str]) -> list[tuple[EntryPoint, str]]:
    """Each with its package. With `metadata.entry_points`, one damaged package would hide all."""
    from importlib.metadata import distributions

    found: dict[str, list[tuple[EntryPoint, str]]] = {}
    for package in distributions():
        try:
            if points := package.entry_points.select(group=ENTRY_POINT_GROUP):
                source = f"{package.name} {package.version}"
                # Of two copies of a package, `import` takes the first too.
                found.setdefault(package.name, [(point, source) for point in points])
        except Exception as error:
            where = getattr(package, "_path", package)
            problems.append(f"bitlathe cannot read {where}: {describe_error(error)}")
    return [point for points in found.values() for point in points]


def _discover(points: list[tuple[EntryPoint, str]], disabled: list[str]) -> list[Entry]:
    entries = {ReferenceBackend.name: Entry(ReferenceBackend.name, "bitlathe")}
    entries[ReferenceBackend.name].backend = ReferenceBackend()
    for point, source in points:
        if first := entries.get(point.name):
            rival = entries[f"{point.name} ({source})"] = Entry(f"{point.name} ({source})", source)
            rival.fail("broken", f"{first.source} already has that name; uninstall one of the two")
            continue
        entries[point.name] = Entry(point.name, source)
        package, _, version = source.rpartition(" ")
        is_ours = point.name in HINTS and package == f"bitlathe-{point.name}"
        if is_ours and (reason := mismatch(package, version)):
            entries[point.name].fail("broken", reason)
        elif point.name not in disabled:
            _load(point, entries[point.name])
    for name, hint in HINTS.items():
        if name not in entries:
            reason = f"its wheel is not installed; run: {hint.install}"
            entries[name] = Entry(name).fail("absent", reason)
    for name in disabled:
        if name in entries:
            entries[name].fail("disabled", "BITLATHE_DISABLE names it")
    return list(entries.values())


def _load(point: EntryPoint, entry: Entry) -> None:
    try:
        kind = point.load()
        if fault := _fault(kind, point.name):
            entry.fail("broken", f"{point.value} from {entry.source} {fault}")
        else:
            entry.backend = kind()
    except BackendAbsent as error:
        entry.fail("absent", str(error), error)
    except (Exception, SystemExit) as error:
        reason = f"loading {point.value} from {entry.source} failed: {describe_error(error)}"
        entry.fail("broken", reason, error)


def _fault(kind: object, name: str) -> str | None:
    """How the object of an entry point breaks the contract, if it does."""
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        return f"is {kind!r}, not a subclass of bitlathe_core.contract.Backend"
    if (contract := getattr(kind, "contract", None)) != CONTRACT_VERSION:
        return (
            f"was written for contract {contract!r}, and this bitlathe has contract "
            f"{CONTRACT_VERSION}; upgrade the older of the two"
        )
    if (own_name := getattr(kind, "name", None)) != name:
        return f"is named {own_name!r}, but its entry point is named {name!r}"
    offers = "operations", "decode_operations", "format_additions", "batch_invariant"
    for field in ("devices", *offers):
        value = getattr(kind, field, None)
        if not (isinstance(value, tuple) and all(isinstance(item, str) for item in value)):
            return f"has {field} = {value!r}, not a tuple of strings"
    # DecodeCall's module is imported only by those who need it.
    known = list(dict.fromkeys([*(call.operation for call in Call.__subclasses__()), "decode"]))
    for operation in kind.operations:
        if operation not in known:
            return f"offers {operation!r}; this bitlathe's operations are {', '.join(known)}"
    if not isinstance(priority := getattr(kind, "priority", None), int):
        return f"has priority = {priority!r}, not an integer"
    return None
