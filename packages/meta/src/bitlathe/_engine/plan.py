"""A program with the kernel that runs it, once it has agreed with the model's own forward."""

from __future__ import annotations

import functools
import logging
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from bitlathe._backends import decode_self_test
from bitlathe._backends.choice import binding, decide
from bitlathe._backends.registry import describe_error, log, registry
from bitlathe._base.modes import run_without_modes
from bitlathe._families.builder import Builder
from bitlathe._families.guard import Declined, Guard
from bitlathe_core import decoder as ops
from bitlathe_core.errors import FallbackWarning, NoBackendError

SWITCH = "BITLATHE_DECODER"
CHUNK = 512
"""The most tokens of a prompt in one call, which bounds the memory that a long one takes."""
TRIAL_POSITIONS = 0, 1, 2, 7, 8, 9
_MOST_DRIFT = 0.25
_KERNELS_LOG = "transformers.integrations.hub_kernels"
"""It warns that a model's own forward is slow, which does not matter in a trial."""

T = TypeVar("T")
BothWays = Callable[[torch.Generator], tuple[Tensor, Tensor]]
"""Runs random tokens at TRIAL_POSITIONS: as a program, and in the model's own forward."""

_is_in_trial = ContextVar("is_in_trial", default=False)
_planning = threading.RLock()


class Plan:
    """Raises Declined if no backend runs both the program and the model's linear layers."""

    def __init__(self, builder: Builder, program: ops.Program) -> None:
        self.program, self.device, self.dtype = program, builder.device, builder.dtype
        self._call = ops.DecodeCall(self.device, self.dtype, builder.exact, program)
        self.decision = decide(self._call)
        if self.decision.kernel.fallback:
            declined = self.decision.declined.items()
            for name, reason in declined:
                if any(
                    it and it.reason == reason for it in registry().entries[name].variants.values()
                ):
                    raise _distrust(name, reason)
            reasons = "".join(f"; {name}: {reason}" for name, reason in declined)
            raise Declined(f"no backend for {self.device} has a decoder{reasons}")
        if others := set(builder.backends.values()) - {self.decision.backend}:
            raise Declined(f"its linear layers run on {min(others)}, which has no decoder")
        self.run: Callable[[Tensor | None, ops.Step], ops.Result] = self.decision.kernel.run
        entry = registry().entries[self.decision.backend]
        subjects = entry.backend, self._call, self.decision.kernel
        if refusal := entry.tried(functools.partial(decode_self_test.check_sizes, *subjects)):
            raise _distrust(entry.name, refusal.reason)

    def check_is_quantized(self) -> None:
        """torch multiplies floats faster than a decoder does."""
        tables = [it.weight for it in self.program.operations if isinstance(it, ops.Embed)]
        outer = {id(weight) for weight in (*tables, self.program.head and self.program.head.weight)}
        sizes = {False: 0, True: 0}
        for weight in self.program.weights():
            sizes[isinstance(weight, Tensor)] += math.prod(weight.shape) * (id(weight) not in outer)
        if sizes[True] > sizes[False]:
            raise Declined("most of its weights are not quantized")

    def compare(self, both_ways: BothWays) -> None:
        """Catches a release of transformers whose classes have changed what they compute.

        In a deep model, two right computations drift apart as their roundings differ, and pick
        other experts. The program's own drift, with and without `exact`, shows how far that goes.
        """

        def run(seed: int) -> tuple[Tensor, Tensor]:
            return both_ways(torch.Generator().manual_seed(seed))

        is_float32 = self.dtype == torch.float32
        logging.getLogger(_KERNELS_LOG).addFilter(_is_no_trial)
        token = _is_in_trial.set(True)
        try:
            for seed in range(3):
                ours, theirs = run(seed)
                error = _typical_error(ours, theirs)
                if error <= (0.02 if is_float32 else 0.1):
                    return
                if error <= _MOST_DRIFT and not (is_float32 and self._call.exact):
                    with self._rounding_otherwise():
                        if error <= 4 * _typical_error(run(seed)[0], ours):
                            return
        finally:
            _is_in_trial.reset(token)
        backend = self.decision.backend
        reason = f"a trial step differs from its own forward by {error:.0%}"
        raise Declined(reason) if backend == "cpu" else _distrust(backend, reason)

    @contextmanager
    def _rounding_otherwise(self) -> Iterator[None]:
        usual, other = self.run, decide(replace(self._call, exact=not self._call.exact))
        self.run = other.kernel.run if other.backend == self.decision.backend else usual
        try:
            yield
        finally:
            self.run = usual


def _distrust(backend: str, reason: str) -> Declined:
    message = f"the {backend} decoder is not used, which is slower: {reason}"
    warnings.warn(f"bitlathe: {message}", FallbackWarning, stacklevel=1)
    return Declined(message)


def _typical_error(found: Tensor, expected: Tensor) -> float:
    """The tokens' median. A text's first have huge activations, which bfloat16 gets badly wrong."""
    found, expected = (it.flatten(0, -2).cpu().double() for it in (found, expected))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(errors.median())


def _is_no_trial(_: logging.LogRecord) -> bool:
    return not _is_in_trial.get()


class Plans(Generic[T]):
    """What `make` gives for each module, made at first use and whenever the module changes.

    The result must not refer to the module itself, which would then never be freed.
    """

    def __init__(self, make: Callable[[Guard, Any], T]) -> None:
        self._make = make
        self._known: WeakKeyDictionary[nn.Module, tuple[Guard, Any, T | str]] = WeakKeyDictionary()

    def get(self, module: nn.Module) -> T:
        """Raises Declined if the module has to run its own forward."""
        if os.environ.get(SWITCH) == "0":
            raise Declined(f"{SWITCH} is 0")
        if _is_in_trial.get():
            raise Declined("a decoder is being compared with it")
        known = self._known.get(module)
        if known is None or known[1] != binding() or not known[0].holds():
            with _planning:
                known = run_without_modes(functools.partial(self._attempt, module))
                self._known[module] = known
        if isinstance(known[2], str):
            raise Declined(known[2])
        return known[2]

    def forget(self, module: nn.Module) -> None:
        """Lets go of the weights that the module had."""
        self._known.pop(module, None)

    def _attempt(self, module: nn.Module) -> tuple[Guard, Any, T | str]:
        self.forget(module)
        guard = Guard(module)
        try:
            guard.no_global_hooks()
            return guard, binding(), self._make(guard, module)
        except (MemoryError, torch.OutOfMemoryError, FallbackWarning):
            raise
        except (Declined, NoBackendError) as error:
            reason = str(error)
        except Exception as error:  # its own forward says what is wrong, if anything is
            reason = f"describing it failed: {describe_error(error)}"
        log(f"{type(module).__name__} runs its own forward: {reason}")
        return guard, binding(), reason
