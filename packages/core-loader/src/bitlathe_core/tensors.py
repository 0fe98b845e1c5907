"""For a backend that hands tensors to native code, which sees only addresses and sizes."""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = ["address", "aligned", "check_memory", "dtype_name"]


def dtype_name(dtype: torch.dtype) -> str:
    """Such as "float16"."""
    return str(dtype).removeprefix("torch.")


def address(tensor: Tensor | None) -> int:
    """0 for None."""
    return 0 if tensor is None else tensor.data_ptr()


def aligned(tensor: Tensor, alignment: int) -> Tensor:
    """A dense tensor, or its copy with the same strides if it is a view at an unaligned address."""
    return tensor.clone() if tensor.data_ptr() % alignment else tensor


def check_memory(backend: str, tensor: Tensor, nbytes: int, device: torch.device) -> None:
    """Raises ValueError unless the tensor is `nbytes` contiguous bytes that exist on `device`."""
    fits = tensor.nbytes == nbytes and tensor.device == device and tensor.is_contiguous()
    # A tensor keeps its shape when its storage is freed, as offloading and sharding do.
    if not fits or (nbytes and not tensor.data_ptr()):
        raise ValueError(
            f"the {backend} kernels need {nbytes} contiguous bytes on {device}, got a "
            f"{tensor.dtype} tensor of shape {list(tensor.shape)} on {tensor.device}"
            + (", with no memory behind it" if fits else "")
        )
