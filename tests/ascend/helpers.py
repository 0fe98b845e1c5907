import numpy as np
import torch

import bitlathe


def to_npu(value, device="npu"):
    """A copy with the same strides, offset and neighbours in memory. Numbers stay as they are."""
    if not isinstance(value, torch.Tensor):
        return value
    whole = value.new_empty(0).set_(value.untyped_storage())
    return whole.to(device).as_strided(value.shape, value.stride(), value.storage_offset())


def assert_same(got, expected):
    """To the bit, but for the payloads of NaNs."""
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def weight(n, k, bits=4, group_size=32, seed=0):
    """A weight on the CPU that any float dtype holds exactly, and its values in float64."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 2**bits, (n, k), dtype=np.uint8)
    scales = 2.0 ** rng.integers(-7, -4, (n, -(-k // group_size)))
    offsets = -scales * rng.integers(0, 2**bits, scales.shape)
    return from_arrays(codes, scales, offsets, bits, group_size)


def from_arrays(codes, scales, offsets, bits, group_size):
    scales, offsets = scales.astype(np.float16), offsets.astype(np.float16)
    group = np.arange(codes.shape[1]) // group_size
    values = scales[:, group].astype(float) * codes + offsets[:, group]
    tensors = map(torch.from_numpy, (codes, scales, offsets))
    w = bitlathe.QuantizedWeight.from_codes(*tensors, bits=bits, group_size=group_size)
    return w, torch.from_numpy(values)


def integers(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-8, 9, shape, generator=generator).to(dtype)
