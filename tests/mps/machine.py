"""Where the tests run: on a Mac's own GPU, or anywhere else on the stand-in in stand_in/."""

import sys

import torch

ON_MAC = sys.platform == "darwin"
DEVICE = "mps" if ON_MAC else "cpu"


def random_weight(n, k, bits, group_size, dtype=torch.float32):
    """Unpacked codes, scales and offsets on the CPU, and the weight's values in float64."""
    generator = torch.Generator().manual_seed(n + k + bits)
    codes = torch.randint(2**bits, (n, k), dtype=torch.uint8, generator=generator)
    scales = (torch.rand(n, -(-k // group_size), generator=generator) + 0.5) / 2**bits
    offsets = torch.rand(scales.shape, generator=generator) - 1
    scales, offsets = scales.to(dtype), offsets.to(dtype)
    return codes, scales, offsets, values_of(codes, scales, offsets, group_size)


def values_of(codes, scales, offsets, group_size):
    group = torch.arange(codes.shape[1]) // group_size
    return codes * scales.double()[:, group] + offsets.double()[:, group]


def bit_stream(codes, bits):
    """Each row as one little-endian number, by Python's integers."""
    size = -(-codes.shape[1] * bits // 8)
    numbers = [sum(code << i * bits for i, code in enumerate(row)) for row in codes.tolist()]
    return torch.tensor([list(n.to_bytes(size, "little")) for n in numbers], dtype=torch.uint8)


def random_input(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def error(got, expected):
    assert got.shape == expected.shape
    return float((got.detach().cpu().double() - expected).norm() / expected.norm())
