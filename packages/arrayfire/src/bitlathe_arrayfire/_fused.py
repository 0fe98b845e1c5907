"""`linear` for few rows on OpenCL: _device/linear.cl reads the packed weight, with no tile."""

from __future__ import annotations

import torch
from torch.nn.functional import pad

from bitlathe_arrayfire import _arrays, _layout
from bitlathe_arrayfire._bindings import native
from bitlathe_arrayfire._compiler import compiled
from bitlathe_arrayfire._libraries import BackendType
from bitlathe_arrayfire._runtime import Device
from bitlathe_arrayfire._weights import DeviceWeight

MAX_ROWS = 16
"""Up to here, its passes over the packed weight move fewer bytes than a float32 tile would."""

_ROWS_PER_PASS = 4
_LANES, _MAX_SLICES = 8, 32  # 256 work-items, which is the limit of AMD's and Intel's smaller GPUs
_FACTOR_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def takes(device: Device, rows: int) -> bool:
    return device.kind is BackendType.opencl and rows <= MAX_ROWS and device.api.shares_opencl()


def linear(device: Device, x: torch.Tensor, weight: DeviceWeight) -> torch.Tensor:
    """x is float32 [M, K], and so is the [M, N] result."""
    info, rows = weight.info, len(x)
    per_pass = 1 if rows == 1 else _ROWS_PER_PASS
    if (info.bits, per_pass) not in device.kernels:
        device.kernels[info.bits, per_pass] = _compile(device, info.bits, per_pass)
    kernel, lanes, slices = device.kernels[info.bits, per_pass]

    x = pad(x, (0, -info.k % _layout.CODES_PER_WORD, 0, -rows % per_pass))
    shape = len(x), _layout.padded_rows(info)
    out = _arrays.empty(device, shape, torch.float32)
    quads = shape[1] // _layout.ROW_MULTIPLE
    factor_type = _FACTOR_TYPES.index(info.scale_dtype)
    kernel.launch(
        [*weight.planes, weight.factors, _arrays.upload(device, x), out],
        [quads, _layout.words(info), _layout.words_per_group(info), factor_type],
        (quads + -quads % lanes, slices, len(x) // per_pass),
        (lanes, slices, 1),
    )
    return _arrays.download(out, shape, torch.float32)[:rows, : info.n].contiguous()


def _compile(device: Device, bits: int, rows: int) -> tuple[native.Kernel, int, int]:
    """The kernel, and the shape of the largest work-group that the device gives it."""
    widths = (*_layout.PLANES[bits], 0, 0)
    macros = {f"WIDTH{plane}": widths[plane] for plane in range(3)}
    macros |= {"ROWS": rows, "MAX_ITEMS": _LANES * _MAX_SLICES}
    kernel = compiled(device, "linear", macros)
    items = kernel.largest_group()
    lanes = min(_LANES, items)
    return kernel, lanes, min(_MAX_SLICES, items // lanes)
