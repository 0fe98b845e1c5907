"""A step of a conversion, and the kinds of step whose inverse follows from one declaration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe._conversion.arranging import check_size, computed, reorder_inputs, select
from bitlathe._conversion.entry import Entry
from bitlathe._conversion.gguf.draft import Draft
from bitlathe._conversion.gguf.source import Source

Order = Callable[[Source | Draft], Tensor]
"""Gives the model's index for each of the file's."""


class Step(NamedTuple):
    """Both directions take a family's steps in the same order."""

    read: Callable[[Source], None] = lambda source: None
    write: Callable[[Draft], None] = lambda draft: None


def integer(setting: str, key: str, default: int | None = None, least: int = 1) -> Step:
    """A setting of the config that the file has under another name."""

    def read(source: Source) -> None:
        source.config[setting] = source.keys.integer(key, default=default, least=least)

    def write(draft: Draft) -> None:
        draft.keys[key] = getattr(draft.config, setting) or 0

    return Step(read, write)


def number(setting: str, key: str, default: float | None = None) -> Step:
    """Likewise, for a positive float."""

    def read(source: Source) -> None:
        source.config[setting] = source.keys.number(key, default=default)

    def write(draft: Draft) -> None:
        if not (value := getattr(draft.config, setting)):
            draft.refuse(setting, value, "a number")
        draft.keys[key] = float(value)

    return Step(read, write)


def fixed(**settings: object) -> Step:
    """Settings that no key states, since llama.cpp runs the family with one value."""
    return Step(lambda source: source.config.update(settings), requires(**settings).write)


def requires(**settings: object) -> Step:
    """Like `fixed`, where transformers has that value by default or the file's tensors tell it."""
    return Step(write=lambda draft: draft.require(**settings))


def transformed(
    pattern: str, to_file: Callable[[Tensor], Tensor], from_file: Callable[[Tensor], Tensor]
) -> Step:
    """The file holds a function of these tensors' values."""
    return Step(
        lambda source: source.change(pattern, lambda _, entry: computed(entry, from_file)),
        lambda draft: draft.compute(pattern, to_file),
    )


def plus_one(pattern: str) -> Step:
    """The file's norms multiply by their weights, and the model's by one more than theirs."""
    return transformed(pattern, lambda values: values + 1, lambda values: values - 1)


def outputs_in(order: Order, pattern: str) -> Step:
    """The file has the outputs of these tensors in another order."""

    def read(source: Source) -> None:
        def restore(name: str, entry: Entry) -> Entry:
            index = order(source)
            check_size(name, entry, 0, len(index))
            return entry if _is_plain(index) else select(entry, index.argsort(), 0)

        source.change(pattern, restore)

    return Step(read, lambda draft: draft.change(pattern, lambda it: it.outputs(order(draft))))


def inputs_in(order: Order, pattern: str) -> Step:
    """The file has the inputs of these matrices in another order."""

    def read(source: Source) -> None:
        def restore(name: str, entry: Entry) -> Entry:
            index = order(source)
            check_size(name, entry, 1, len(index))
            return entry if _is_plain(index) else reorder_inputs(entry, index.argsort())

        source.change(pattern, restore)

    def write(draft: Draft) -> None:
        draft.change(pattern, lambda tensor: replace(tensor, columns=order(draft)))

    return Step(read, write)


def _is_plain(index: Tensor) -> bool:
    return torch.equal(index, torch.arange(len(index)))
