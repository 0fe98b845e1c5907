"""What a module with quantized parameters does differently: moving, saving and loading them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bitlathe.nn import _offload
from bitlathe.nn._state import REQUIRED, SUFFIXES, Header, from_tensors, to_tensors
from bitlathe.nn._tensor import DTYPES, QuantizedTensor
from bitlathe.nn._tensor.writes import replace_in_place
from bitlathe_core.format import PLAIN


class QuantizedModule(torch.nn.Module):
    """A base class for any module that has a QuantizedTensor among its own parameters."""

    def _quantized(self) -> dict[str, QuantizedTensor]:
        parameters: dict[str, Any] = self._parameters
        return {k: v for k, v in parameters.items() if isinstance(v, QuantizedTensor)}

    @contextmanager
    def _hiding_quantized(self) -> Iterator[dict[str, QuantizedTensor]]:
        """Hides the quantized parameters from torch's own code, keeping their order."""
        hidden = self._quantized()
        try:
            self._parameters.update(dict.fromkeys(hidden))
            yield hidden
        finally:
            self._parameters.update(hidden)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for tensor in self._quantized().values():
            with torch.no_grad():
                applied = fn(tensor)
            if applied is not tensor:
                replace_in_place(
                    tensor, applied._like() if isinstance(applied, QuantizedTensor) else applied
                )
        with self._hiding_quantized():
            return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, tensor in self._quantized().items():
                destination.update(to_tensors(prefix + name, tensor))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        strays: list[str] = []
        with self._hiding_quantized() as quantized:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, strays, error_msgs
            )
        ours = {prefix + name + suffix for name in quantized for suffix in ("", *SUFFIXES)}
        unexpected_keys.extend(key for key in strays if key not in ours)
        assign = local_metadata.get("assign_to_params_buffers", False)
        for name, tensor in quantized.items():
            key = prefix + name
            is_whole = isinstance(state_dict.get(key), QuantizedTensor)
            needed = [key] if is_whole else [key, *(key + suffix for suffix in REQUIRED)]
            missing = [name for name in needed if name not in state_dict]
            if missing == needed:
                missing_keys.extend(missing)
                continue
            try:
                replace_in_place(tensor, _loaded(key, state_dict, missing, tensor, assign))
            except (ValueError, TypeError) as error:
                error_msgs.append(str(error))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook":
            _offload.adapt(self, value)
        super().__setattr__(name, value)


def _loaded(
    key: str, state: dict[str, Any], missing: list[str], old: QuantizedTensor, assign: bool
) -> QuantizedTensor:
    value = state.get(key)
    if isinstance(value, QuantizedTensor):
        header, weight = Header.of(value), value.quantized
    else:
        if value is not None:  # a float weight has a better explanation than "missing"
            header = Header.read(key, value)
        if missing:
            raise ValueError(f"{key} cannot be loaded without {', '.join(missing)}")
        weight = from_tensors(key, header, state)
    if header._replace(dtype=0, encoding=PLAIN) != Header.of(old)._replace(dtype=0, encoding=PLAIN):
        raise ValueError(
            f"{key} does not match: the checkpoint has shape {list(header.shape)}, "
            f"bits={weight.bits} and group_size={weight.group_size}, and the model has "
            f"{list(old.shape)}, {old.bits} and {old.group_size}; quantize the model as the "
            "checkpoint was, or use bitlathe.load(folder, into=model)"
        )
    if assign:
        return old._like(weight, DTYPES[header.dtype])
    if old.is_meta and weight.device.type != "meta":
        warnings.warn(f"{key} is on meta and stays there; pass assign=True", stacklevel=2)
    return old._like(weight.to(old.device))
