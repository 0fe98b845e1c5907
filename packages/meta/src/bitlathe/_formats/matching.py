"""Matching a checkpoint's entries with a model's tensors, and then reading them."""

from __future__ import annotations

import ctypes
import math
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bitlathe._base.extras import is_pretrained
from bitlathe._checkpoint.shards import Shard, cut, shard_header
from bitlathe._conversion.entry import Checkpoint, Entry
from bitlathe._families.family import DRAFTER
from bitlathe._formats.experts import with_fused_experts
from bitlathe._weight.weight import QuantizedWeight
from bitlathe.nn._slots import is_transposed, slots
from bitlathe.nn._state import Header
from bitlathe.nn._tensor import DTYPES
from bitlathe_core.errors import CheckpointError
from bitlathe_core.format import StoredWeight

# Buffers that older releases of transformers saved.
_OBSOLETE = (
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention)\.(masked_)?bias$",
)
_TRIM_EVERY = 2**26
"""Values. In between, scratch tensors reuse their pages."""


class Match:
    """The entries under a model's own names, with every shape checked and no weight read yet.

    `dtypes` has the dtype of each tensor that is not to keep its stored one.
    """

    def __init__(
        self, checkpoint: Checkpoint, model: nn.Module, dtypes: Mapping[str, torch.dtype]
    ) -> None:
        self.checkpoint, self.dtypes = checkpoint, dtypes
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.entries, self._ignored, self._optional = checkpoint.entries, [*_OBSOLETE], set[str]()
        if is_pretrained(model):
            from bitlathe._base.transformers_internals import ignored_patterns, unsaved_keys
            from bitlathe._formats.renaming import renamed

            self._ignored += ignored_patterns(model)
            self._optional.update(unsaved_keys(model))
            if not any(name.startswith(DRAFTER) for name in self.entries):
                self._optional.update(key for key in self.state if key.startswith(DRAFTER))
            is_native = checkpoint.is_ours or checkpoint.format == "gguf"
            if not (is_native and self.entries.keys() <= self.state.keys()):
                self.entries = renamed(self.entries, model, experts=not checkpoint.is_ours)
        self.is_renamed = self.entries is not checkpoint.entries
        parameters = {slot.key: slot for slot in slots(model)}
        if not checkpoint.is_ours:
            with torch.device("cpu"):
                self.entries = with_fused_experts(self.entries, model)
        self._transposed = {key for key, slot in parameters.items() if is_transposed(slot)}
        self._errors: dict[str, float] = {}
        self._untrimmed = 0
        self.headers: dict[str, Header] = {}
        """Of the quantized entries for which the model has a place."""
        for name in filter(self.entries.__contains__, self.state):
            self._check(name, self.entries[name], name)
            if name in self.headers and name not in parameters:
                file = self.entries[name].file
                raise CheckpointError(f"{file}: {name} is quantized, but is not a parameter")
        self.sources = self._find_sources(getattr(model, "all_tied_weights_keys", {}))
        """The name of the entry for each of the model's tensors that has one."""

    def _check(self, name: str, entry: Entry, key: str) -> None:
        target, is_flipped = self.state[key], self._is_flipped(name)
        shape = (*entry.shape[:-2], *entry.shape[:-3:-1]) if is_flipped else entry.shape
        if shape != tuple(target.shape):
            raise CheckpointError(
                f"{entry.file}: {name} has shape {list(shape)}, but the model's has "
                f"{list(target.shape)}"
            )
        if target.is_floating_point() and not entry.is_float:
            raise CheckpointError(f"{entry.file}: {name} must hold floats, and does not")
        if entry.kind is not None:
            dtype = target.dtype if target.dtype in DTYPES else torch.float32
            bits, group_size, encoding = entry.kind
            self.headers[name] = entry.header or Header.make(
                entry.shape, bits, group_size, is_flipped, dtype, encoding
            )

    def _is_flipped(self, name: str) -> bool:
        """GPT-2 and some experts hold as [K, N] what other tools store as [N, K]."""
        entry = self.entries[name]
        outputs_first = bool(entry.kind or entry.expansion or entry.outputs_first)
        return name in self._transposed and not entry.header and outputs_first

    def _find_sources(self, declared: Mapping[str, str]) -> dict[str, str]:
        """A tied tensor takes its partner's entry, unless it was saved with values of its own."""
        saved = self.checkpoint.settings.get("tied")
        ties = {**declared, **(saved if isinstance(saved, dict) else {})}
        groups = {
            key: id(self.state.get(str(ties.get(key)), tensor))
            for key, tensor in self.state.items()
        }
        first: dict[int, str] = {}
        for key in sorted(filter(self.entries.__contains__, self.state), key=ties.__contains__):
            first.setdefault(groups[key], key)
        sources = {}
        for key in self.state:
            name = first.get(groups[key])
            if key in self.entries and name is not None:
                is_copy = name != key and _are_equal(self.entries[key], self.entries[name])
                sources[key] = name if is_copy else key
            elif name is not None:
                self._check(name, self.entries[name], key)
                sources[key] = name
        return sources

    def check_complete(self, *, allow_extra_floats: bool) -> list[str]:
        """Raises if either side has a tensor that the other lacks. Returns the extra floats."""
        for key in self.state:
            if key not in self.sources and key not in self._optional:
                raise CheckpointError(f"{self.checkpoint.location} lacks the tensor {key}")
        unplaced = sorted(self.entries.keys() - self.state.keys())
        extra = [name for name in unplaced if not self._is_spare(name, self.entries[name])]
        for name in extra:
            if (entry := self.entries[name]).kind or not allow_extra_floats:
                raise CheckpointError(f"{entry.file}: the model has no place for {name}")
        return extra

    def _is_spare(self, name: str, entry: Entry) -> bool:
        if any(re.search(pattern, name) for pattern in self._ignored):
            return True
        # AutoGPTQ gave every layer a bias, of zeros where it had none.
        is_bias = name.endswith(".bias") and not self.checkpoint.is_ours
        return is_bias and entry.is_plain_float and not entry.read().any()

    def warn_of_costs(self) -> None:
        """Says, after reading, what it costs that some tensors cannot stay as they were stored."""
        entries = {name: self.entries[name] for name in self.sources.values()}
        for is_packed in (False, True):
            costs = {
                name: entry.expansion
                for name, entry in entries.items()
                if entry.expansion and bool(entry.kind) == is_packed
            }
            if not costs:
                continue
            if is_packed:
                after = sum(self.headers[name].on_meta().nbytes for name in costs)
                error = max(self._errors.get(name, 0) for name in costs)
                fate = "are widened to a type that the kernels take"
                rest = f", and rounding changed each by up to {error:.2%}" if error else ""
            else:
                after = sum(self.state[name].numel() * self.dtypes[name].itemsize for name in costs)
                fate = "cannot stay packed, and become floats"
                rest = ", and run slower; bitlathe.quantize(model) packs them"
            before = sum(cost.nbytes for cost in costs.values())
            reasons = ", ".join(sorted({cost.reason for cost in costs.values()}))
            warnings.warn(
                f"{self.checkpoint.location}: {len(costs)} of its tensors, such as {min(costs)}, "
                f"{fate} ({reasons}). They take {after / 1e6:,.2f} MB instead of "
                f"{before / 1e6:,.2f} MB{rest}",
                stacklevel=5,
            )

    def tensor(self, name: str, device: torch.device) -> Tensor:
        with self._reading(name):
            values: Tensor = self.entries[name].read()
        values = values.mT.contiguous() if self._is_flipped(name) else values
        return values.to(device, self.dtypes.get(name) if values.is_floating_point() else None)

    def weight(
        self, name: str, device: torch.device, shard: Shard | None = None
    ) -> QuantizedWeight:
        entry, header = self.entries[name], self.headers[name]
        self._untrimmed += 0 if entry.header else math.prod(header.shape)  # ours leave no holes
        if self._untrimmed >= _TRIM_EVERY:
            self._untrimmed = 0
            _trim_heap()
        with self._reading(name):
            if entry.header and shard and shard.dim == 0:  # only its own rows are read
                stored, perm, _ = entry.read(range(shard.start, shard.stop))
            else:
                stored, perm, self._errors[name] = entry.read()
                stored = cut(name, header, stored, perm, shard) if shard else stored
            header = shard_header(name, header, shard) if shard else header
            stored = StoredWeight(*(part.to(device) for part in stored))
            return header.weight(name, stored, None if perm is None else perm.to(device))

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            with torch.device("cpu"), torch.inference_mode(False):
                yield
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"{self.entries[name].file}: {error}") from error


def _are_equal(one: Entry, other: Entry) -> bool:
    return one.is_plain_float and other.is_plain_float and torch.equal(one.read(), other.read())


def _trim_heap() -> None:
    """glibc would keep the holes that scratch tensors leave between weights: a tenth of a model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
