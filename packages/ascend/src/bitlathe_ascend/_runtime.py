"""torch_npu: its chip, its tensors' formats, and the way onto its stream."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from bitlathe_ascend._bindings import native
from bitlathe_ascend._libraries import acl_library, kernel_library
from bitlathe_core.errors import BackendAbsent

ND = 2
"""ACL's name for a tensor's plain format."""
_PLAIN_FORMATS = frozenset({0, 1, ND, 30})  # and NCHW, NHWC and NCDHW


@cache
def torch_npu() -> Any:
    if importlib.util.find_spec("torch_npu") is None:
        release = ".".join(torch.__version__.split(".")[:2])
        raise BackendAbsent(
            f'torch_npu is not installed; install CANN, then pip install "torch-npu=={release}.*"'
        )
    return importlib.import_module("torch_npu")


def chip_name() -> str:
    """Such as Ascend910B4. All the NPUs of one machine are alike."""
    npu = torch_npu().npu
    if not npu.device_count():
        raise BackendAbsent("torch_npu sees no NPU; check `npu-smi info`")
    npu.init()
    return str(npu.get_device_name())


@cache
def _native_device(index: int) -> native.Device:
    return native.Device(acl_library(), kernel_library(), index)


def launch(method: Callable[..., bool], index: int, *arguments: object) -> None:
    """Queues a kernel on the current stream of a device, after all that torch_npu has queued."""
    plugin, device = torch_npu(), _native_device(index)
    # This getter waits until torch_npu's task queue is empty. Its NoWait twin does not.
    stream = plugin._C._npu_getCurrentRawStream(index)
    if not stream:
        raise RuntimeError(f"torch_npu's task queue for npu:{index} has failed or stopped")
    if method(device, stream, *arguments):
        return
    with plugin.npu.device(index):
        plugin.npu.set_device(index)  # The line above may put off telling ACL.
        if not method(device, stream, *arguments):
            raise RuntimeError(f"npu:{index} cannot be made this thread's device")


def has_plain_format(tensor: torch.Tensor) -> bool:
    """Whether its strides describe its memory. In a private format such as NZ, they do not."""
    return _format_getter()(tensor) in _PLAIN_FORMATS


@cache
def _format_getter() -> Any:
    return torch.ops.npu.get_npu_format.default


def matmul_rounds_float32() -> bool:
    """Whether torch_npu has been allowed to round a matmul's float32 inputs, as to HF32."""
    option = torch_npu()._C._npu_getOption
    return (
        option("ALLOW_MATMUL_HF32") == b"enable"
        or option("ACL_PRECISION_MODE") == b"allow_fp32_to_fp16"
        or option("CUBE_MATH_TYPE") not in (None, b"", b"0")
    )
