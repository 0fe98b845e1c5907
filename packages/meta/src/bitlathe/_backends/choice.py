"""Chooses a kernel for each call, and says why."""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from bitlathe._backends.hints import HINTS
from bitlathe._backends.registry import Entry, Status, describe_error, log, ready_backend, registry
from bitlathe._backends.widening import Widened, widened_info, widened_kernel
from bitlathe._base.devices import is_present
from bitlathe._base.modes import is_tracing
from bitlathe_core.contract import STORED, Backend, Call, Kernel, Layout, LinearCall, Refusal
from bitlathe_core.errors import FallbackWarning, NoBackendError
from bitlathe_core.format import FLOAT_DTYPES, WeightInfo

CACHE_SIZE = 4096

Operator = TypeVar("Operator", bound=Callable[..., Any])


@dataclass(frozen=True)
class Explanation:
    """Which kernel a call runs on."""

    backend: str
    kernel: str
    declined: dict[str, str]
    """The reason of each backend that was passed over."""

    def __str__(self) -> str:
        return f"{self.backend} runs {self.kernel}{_listing(self.declined)}"


Explanation.__module__ = "bitlathe._choice"  # the path in pickles


class _Thread(threading.local):
    bound: tuple[str, ...] = ()
    """The names given to the open `use` blocks, innermost first."""


_thread = _Thread()
_describers: dict[Callable[..., Any], Callable[..., Call]] = {}
_chosen: dict[Hashable, Kernel] = {}
_warned: set[Hashable] = set()
_warned_lock = threading.RLock()


def backends() -> list[Status]:
    """Starts every backend, and returns the `.name`, `.state` and `.reason` of each."""
    return [_with_hint(entry, entry.status()) for entry in registry().entries.values()]


@contextmanager
def use(name: str) -> Iterator[None]:
    """Runs this thread's calls on one backend, or raises NoBackendError with its reason.

    Operations that the backend does not offer are chosen as they would be outside the block.
    """
    entry = registry().entries.get(name) if isinstance(name, str) else None
    if entry is None or entry.failure or not entry.must_wait():
        ready_backend(name)
    outer = _thread.bound
    _thread.bound = (name, *outer)
    try:
        # Otherwise a GPU's backward pass runs on another thread, outside this block.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _thread.bound = outer


def explain(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernel `operator(*args, **kwargs)` would run on, without running it."""
    describe = _describers.get(operator) if callable(operator) else None
    if describe is None:
        raise TypeError(
            "explain: the first argument must be one of bitlathe's operators (linear, matmul, "
            "scaled_matmul or mul), as in explain(bitlathe.linear, x, w), or a model alone; "
            f"got {operator!r}"
        )
    decision = _decide(describe(*args, **kwargs), _thread.bound)
    return Explanation(decision.backend, decision.kernel.name, decision.declined)


def explainable(describe: Callable[..., Call]) -> Callable[[Operator], Operator]:
    """Lets `explain` take an operator. `describe` validates its arguments and returns its call."""

    def register(operator: Operator) -> Operator:
        _describers[operator] = describe
        return operator

    return register


def binding() -> tuple[str, ...]:
    """What a choice depends on besides its call: this thread's open `use` blocks."""
    return _thread.bound


def decide(call: Call) -> Decision:
    """Chooses anew, and neither warns nor remembers."""
    return _decide(call, _thread.bound)


def choose(*call: Any) -> Kernel:
    """`choose(call_type, *fields)` is the kernel for `call_type(*fields)`."""
    key = _thread.bound, call
    kernel = _chosen.get(key)
    return kernel if kernel is not None else _choose_anew(key)


def choose_for_experts(*fields: Any) -> Kernel:
    """The kernel for `LinearCall(*fields)`. It has `run_experts` only if that passed its test."""
    kernel = choose(LinearCall, *fields)
    if kernel.run_experts is None:
        return kernel
    key = _thread.bound, ("experts", *fields)
    if key in _chosen:
        return _chosen[key]
    call = LinearCall(*fields)
    entry = registry().entries[_decide(call, _thread.bound).backend]
    tested = kernel
    if isinstance(kernel.layout, Widened):
        call = replace(call, weight=widened_info(call.weight))
        tested = _decide(call, (entry.name,)).kernel
    if isinstance(answer := entry.checked(call, tested, experts=True), Refusal):
        message = f"bitlathe runs experts one by one:{_listing({entry.name: answer.reason})}"
        _warn_once({answer.reason}, message)
        kernel = replace(kernel, run_experts=None)
    _remember(key, kernel, entry)
    return kernel


def home_layout(info: WeightInfo, device: torch.device) -> Layout:
    """The layout in which a weight is held on a device: that of its one-row kernel.

    That is the kernel for float32, or for 16 bits where float32 has only a fall-back.
    """
    if device.type == "meta" or 0 in (info.n, info.k) or is_tracing():
        return STORED
    for dtype in FLOAT_DTYPES:
        with suppress(NoBackendError):
            kernel = _decide(LinearCall(device, dtype, 1, info, False), ()).kernel
            if not kernel.fallback:
                return kernel.layout
    return STORED


def _choose_anew(key: tuple[tuple[str, ...], tuple[Any, ...]]) -> Kernel:
    bound, (call_type, *fields) = key
    call = call_type(*fields)
    decision = _decide(call, bound)
    log(f"{call}: {Explanation(decision.backend, decision.kernel.name, decision.declined)}")
    if call.device.type != "meta" and not (decision.provisional and is_tracing()):
        _warn_if_slow(call, decision)
    if not decision.provisional:
        _remember(key, decision.kernel, registry().entries[decision.backend])
    return decision.kernel


def _remember(key: Hashable, kernel: Kernel, entry: Entry) -> None:
    if entry.must_wait():  # the kernel could not be tested, so it is chosen again afterwards
        return
    if len(_chosen) >= CACHE_SIZE:
        _chosen.clear()
    _chosen[key] = kernel


@dataclass
class Decision:
    backend: str
    kernel: Kernel[Any]
    declined: dict[str, str] = field(default_factory=dict)
    forced: bool = False
    provisional: bool = False
    """Whether a backend that could not be started yet might have taken the call."""


_NOT_STARTED = Refusal("it cannot start during tracing or graph capture; run one call beforehand")


def _decide(call: Call, bound: tuple[str, ...]) -> Decision:
    entries, preferred = registry().entries, registry().preferred
    for name in bound:
        if _offers(entries[name], call):
            answer = _ask(entries[name], call, by_name=True)
            if isinstance(answer, Refusal):
                raise NoBackendError(
                    f"{call.operation}: use({name!r}) is in force, and {name} declined: "
                    f"{answer.reason}"
                )
            return Decision(name, answer, forced=True)

    declined: dict[str, str] = {}
    provisional = False
    for entry in sorted(entries.values(), key=lambda entry: entry.name != preferred):
        by_name = entry.name == preferred
        if not (by_name or entry.source or entry.serves(call.device)):
            continue  # it is not installed, and would not take this device anyway
        answer = _ask(entry, call, by_name)
        if isinstance(answer, Kernel):
            return Decision(entry.name, answer, declined, by_name, provisional)
        declined[entry.name] = answer.reason
        provisional |= answer is _NOT_STARTED
    raise NoBackendError(f"{call.operation} on {call.device} has no backend:{_listing(declined)}")


def _offers(entry: Entry, call: Call) -> bool:
    return entry.backend is None or call.operation in entry.backend.operations


def _ask(entry: Entry, call: Call, by_name: bool) -> Kernel | Refusal:
    backend = entry.backend
    if backend is not None and not entry.failure:
        if not entry.serves(call.device):
            return Refusal(f"tensors on {call.device}; it takes {' and '.join(backend.devices)}")
        if not _offers(entry, call):
            return Refusal(f"it does not offer {call.operation}")
        if not (backend.automatic or by_name):
            return Refusal(f"it is chosen only by name, as in bitlathe.use({entry.name!r})")
        if not entry.start(call.device):
            return _NOT_STARTED
    if backend is None or entry.failure:
        status = entry.status()
        return Refusal(f"{status.state}: {status.reason}")
    if call.operation == "decode" and (refusal := _lacks_operations(backend, call)):
        return refusal
    if lacking := _additions(call).difference(backend.format_additions):
        return _ask_widened(entry, call, by_name, lacking)
    try:
        answer = backend.select(call)
    except Exception as error:
        return Refusal(f"its select failed: {describe_error(error)}")
    if not isinstance(answer, Kernel | Refusal):
        return Refusal(f"its select returned {answer!r}, not a Kernel or a Refusal")
    return entry.checked(call, answer) if isinstance(answer, Kernel) else answer


def _lacks_operations(backend: Backend, call: Any) -> Refusal | None:
    if not backend.decode_operations:
        return Refusal(
            "its decoder lists no decode_operations, so it was written for an older bitlathe; "
            "see the changelog"
        )
    lacking = call.program.kinds.difference(backend.decode_operations)
    return Refusal(f"its decoder has no {' or '.join(sorted(lacking))}") if lacking else None


def _additions(call: Any) -> frozenset[str]:
    """What the call's weights use of format 2."""
    if call.operation == "decode":
        infos = {it.info for it in call.program.weights() if not isinstance(it, torch.Tensor)}
        return frozenset[str]().union(*(info.encoding.additions for info in infos))
    return call.weight.encoding.additions if hasattr(call, "weight") else frozenset()


def _ask_widened(
    entry: Entry, call: Any, by_name: bool, lacking: frozenset[str]
) -> Kernel | Refusal:
    if call.operation == "decode":
        return Refusal(f"its decoder takes no {' or '.join(sorted(lacking))} weights")
    answer = _ask(entry, replace(call, weight=widened_info(call.weight)), by_name)
    return widened_kernel(call, call.weight, answer) if isinstance(answer, Kernel) else answer


def _warn_if_slow(call: Call, decision: Decision) -> None:
    """Warns, once for each cause, if the call misses the preferred backend or falls back."""
    if decision.forced:
        return
    entries, preferred = registry().entries, registry().preferred
    reasons = {
        name: reason
        for name, reason in decision.declined.items()
        if (name == preferred and _offers(entries[name], call))
        or (decision.kernel.fallback and entries[name].serves(call.device))
    }
    if not (reasons or decision.kernel.fallback):
        return
    # Sizes are left out of a cause, or each new sequence length could warn again.
    bits = getattr(getattr(call, "weight", None), "bits", None)
    causes: set[Hashable] = {
        (name, call.device.type)
        if entries[name].failure
        else (name, call.operation, bits, re.sub(r"\b\d+\b", "", reason))
        for name, reason in reasons.items()
    } or {call.device.type}
    message = f"bitlathe runs {call.operation} on {call.device} with "
    message += (
        f"the slow {decision.backend} backend" if decision.kernel.fallback else decision.backend
    )
    if preferred in reasons:
        message += f", although BITLATHE_BACKEND is {preferred}"
    message += _listing(reasons) or f"\n  no installed backend takes {call.device.type} tensors"
    _warn_once(causes, message)


def _warn_once(causes: set[Hashable], message: str) -> None:
    with _warned_lock:
        if not causes <= _warned:
            warnings.warn(message, FallbackWarning, stacklevel=_callers_level())
            _warned.update(causes)  # not reached, so raised again, if warnings are errors


def _callers_level() -> int:
    """The stack level, for a warning, of the nearest caller outside bitlathe and torch."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in (
        "bitlathe",
        "torch",
    ):
        level, frame = level + 1, frame.f_back
    return level


def _with_hint(entry: Entry, status: Status) -> Status:
    if status.state == "absent" and not entry.source:
        for kind in HINTS[entry.name].devices:
            if is_present(kind):
                return replace(status, reason=f"a {kind} device is present, but {status.reason}")
    return status


def _listing(reasons: dict[str, str]) -> str:
    return "".join(f"\n  {name}: " + text.replace("\n", "\n    ") for name, text in reasons.items())
