"""Checks of the arguments that weights, operators and layers share."""

from __future__ import annotations

from numbers import Integral

import torch

from bitlathe_core.format import FLOAT_DTYPES


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_bits(operation: str, bits: int, name: str = "bits") -> int:
    if not _is_integer(bits):
        raise TypeError(f"{operation}: {name} must be an integer from 1 to 8, got {bits!r}")
    if not 1 <= bits <= 8:
        raise ValueError(f"{operation}: {name} must be from 1 to 8, got {bits}")
    return int(bits)


def check_group_size(operation: str, group_size: int | None) -> int | None:
    if group_size is None:
        return None
    problem = (
        f"{operation}: group_size must be a positive multiple of 16, or None for one group per "
        f"row, got {group_size!r}"
    )
    if not _is_integer(group_size):
        raise TypeError(problem)
    if not 0 < group_size < 2**63 or group_size % 16:
        raise ValueError(problem)
    return int(group_size)


def check_flag(operation: str, name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{operation}: {name} must be True or False, got {value!r}")
    return value


def check_float_dtype(operation: str, name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{operation}: {name} must be float32, bfloat16 or float16, got {dtype!r}; "
            "cast it to one of those"
        )


def check_dense(operation: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{operation}: {name} must be a torch.Tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        kind = "nested" if value.is_nested else str(value.layout)
        fix = "pad it" if value.is_nested else "call .to_dense() on it"
        raise TypeError(f"{operation}: {name} must be a dense tensor, got a {kind} one; {fix}")


def check_device(operation: str, name: str, value: torch.Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(
            f"{operation}: {name} is on {value.device} but the weight is on {device}; "
            "move one of them with .to()"
        )


def usable_device(operation: str, device: torch.device | str | int) -> torch.device:
    """The device with its index, as tensors report it, if torch can put a tensor there."""
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"{operation}: device must be a torch.device or its name, got {device!r}")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(
            f"{operation}: cannot use the device {str(device)!r} ({cause}); name one that this "
            "machine and this build of torch have, such as 'cpu'"
        ) from None
