"""Reads a model's facts, and can tell later whether they all still hold.

A program stands in for modules that are then never called. So it is described only through a
Guard, which checks every fact again before each step. Most facts are entries of dicts, and for
those it is enough that the dicts' versions have not changed.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

from torch import Tensor, nn

from bitlathe._base.torch_internals import GLOBAL_HOOKS, dict_version
from bitlathe.nn._layers import float_class

_LIBRARIES = ("bitlathe", "kernels", "peft", "torch", "transformers")
# transformers leaves these on a model after a call for hidden states. They act only in such a call.
_IDLE_HOOK = "transformers.utils.output_capturing"

_Facts = dict[Callable[..., Any], list[list[Any]]]
"""By a function: its results, and then each of its arguments."""

_OF_DICTS = (dict.get, dict.__contains__, len)
_BY_VALUE = (len, type, Tensor.data_ptr, Tensor.is_contiguous)


class Declined(Exception):
    """Why the modules must run themselves."""


class Guard:
    """It holds the root's attributes but not the root, which can therefore be a weak key."""

    def __init__(self, root: nn.Module) -> None:
        self.sees_output_flags = False
        """Whether the root's own arguments tell when transformers' idle hooks would act."""
        self._names = {id(root): type(root).__name__}
        self._seen: set[tuple[int, ...]] = set()
        self._facts: _Facts = {}
        self._entries: _Facts = {}
        self._dicts: dict[int, dict[Any, Any]] = {}
        self._versions: list[int] = []
        self._empty: list[dict[Any, Any]] = []
        self._settings: list[Any] = []
        self._copies: list[Any] = []

    def holds(self) -> bool:
        # A step leaves nothing in the processor's caches. Copying a list touches its items in a
        # loop so tight that their misses overlap.
        versions = list(map(dict_version, list(self._dicts.values())))
        if versions != self._versions:
            if not _hold(self._entries):
                return False
            self._versions = versions
        try:
            return not any(self._empty) and self._settings == self._copies and _hold(self._facts)
        except (RuntimeError, ValueError):  # a setting has become an array
            return False

    def decline(self, module: nn.Module, reason: str) -> Declined:
        return Declined(f"{self._names[id(module)]} {reason}")

    def read(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """`read(*arguments)`, which must not raise however the arguments change."""
        value = read(*arguments)
        if (key := (id(read), *map(id, arguments))) not in self._seen:
            self._seen.add(key)
            facts = self._facts
            if read in _OF_DICTS:
                facts, self._dicts[id(arguments[0])] = self._entries, arguments[0]
            columns = facts.setdefault(read, [[] for _ in key])
            for column, item in zip(columns, (value, *arguments), strict=True):
                column.append(item)
        return value

    def get(self, owner: Any, name: str) -> Any:
        """An attribute of the object itself, or None."""
        return self.read(dict.get, vars(owner), name)

    def settings(self, settings: Any) -> Any:
        """A dict or a list of plain values, which may be changed in place."""
        self._settings.append(settings)
        self._copies.append(_copied(settings))
        return settings

    def tensor(self, module: nn.Module, name: str) -> Any:
        """A parameter or a buffer, or None."""
        for tensors in (self.get(module, "_parameters"), self.get(module, "_buffers")):
            if self.read(dict.__contains__, tensors, name):
                return self.read(dict.get, tensors, name)
        raise self.decline(module, f"has a {name} that is no parameter")

    def memory(self, tensor: Tensor) -> Tensor:
        """A tensor whose values a kernel reads where they lie."""
        self.read(Tensor.data_ptr, tensor)
        return tensor

    def outsider(self, module: nn.Module) -> nn.Module:
        """A module that is not under the root."""
        self._names[id(module)] = type(module).__name__
        return module

    def has_child(self, parent: nn.Module, name: str) -> bool:
        return self.read(dict.get, self.get(parent, "_modules"), name) is not None

    def child(self, parent: nn.Module, name: str) -> Any:
        """A child that is still called, or that only holds others."""
        child = self.read(dict.get, self.get(parent, "_modules"), name)
        if child is None:
            raise self.decline(parent, f"has no module named {name}")
        self._names[id(child)] = f"{self._names[id(parent)]}.{name}"
        self.read(type, child)
        return child

    def replaced(self, parent: nn.Module, name: str) -> Any:
        """A child that the program replaces, so that a call of it must do nothing else."""
        child = self.child(parent, name)
        self.no_hooks(child)
        self.own_methods(child)
        return child

    def no_hooks(self, module: nn.Module) -> None:
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            if self._has_hook(self.get(module, name)):
                raise self.decline(module, "has a hook")
        if self.get(module, "forward") is not None:
            raise self.decline(module, "has a forward of its own, as with offloading")

    def own_methods(self, module: nn.Module) -> None:
        """Checks that neither the module nor its class has had a method of its forward replaced."""
        kind = float_class(type(module))
        self.unpatched(type(module), "forward")
        for name in methods(kind) if kind.__module__.startswith("transformers.") else ():
            self.unpatched(kind, name)
            if name != "forward" and self.get(module, name) is not None:
                raise self.decline(module, f"has a {name} of its own")

    def no_global_hooks(self) -> None:
        if any(map(self._has_hook, GLOBAL_HOOKS)):
            raise Declined("a hook is registered for all modules")

    def _has_hook(self, hooks: dict[int, Any]) -> bool:
        if not hooks:
            self._empty.append(hooks)
            return False
        self.read(len, hooks)
        found = [self.read(dict.get, hooks, key) for key in hooks]
        are_idle = all(getattr(hook, "__module__", None) == _IDLE_HOOK for hook in found)
        return not (are_idle and self.sees_output_flags)

    def unpatched(self, owner: Any, name: str) -> None:
        """Checks that a function of a class or a Python module, if any, is a library's own."""
        if inspect.ismodule(owner):  # an entry of a dict costs nothing to check again
            function = self.get(owner, name)
        else:
            function = self.read(getattr, owner, name, None)
        if function is not None and not is_original(function):
            raise Declined(f"{owner.__name__}.{name} has been patched")

    def unpatched_entry(self, interface: Any, key: str) -> None:
        """The same for a function in one of transformers' registries."""
        for mapping in (interface._local_mapping, interface._global_mapping):
            if not is_original(self.read(dict.get, mapping, key)):
                raise Declined(f"{key} has been replaced in {type(interface).__name__}")


def methods(kind: type) -> list[str]:
    """Those that the class itself defines, and that its forward could call."""
    found = (
        name
        for name, value in vars(kind).items()
        if callable(value) and not isinstance(value, type | staticmethod)
    )
    return [name for name in found if not name.startswith("__") and name != "extra_repr"]


def _copied(value: Any) -> Any:
    """Other objects are shared, and so stay equal to themselves whatever their `==` does."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value


def _hold(facts: _Facts) -> bool:
    for read, (values, *arguments) in facts.items():
        found = map(read, *map(list, arguments))
        if not (list(found) == values if read in _BY_VALUE else all(map(is_, found, values))):
            return False
    return True


def is_original(function: Any) -> bool:
    return all(home.partition(".")[0] in _LIBRARIES for home in _homes(function))


def _homes(function: Any) -> Iterator[str]:
    """The modules that define a function and what it wraps. `functools.wraps` cannot hide them."""
    while function is not None:
        scope = getattr(function, "__globals__", None)
        if inspect.isbuiltin(function):
            yield function.__module__ or "torch"  # its compiled functions have no module
        else:
            yield type(function).__module__ if scope is None else scope.get("__name__", "")
        function = getattr(function, "__wrapped__", None)
