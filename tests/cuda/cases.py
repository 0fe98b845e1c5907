"""Conformance cases of our own choosing, for paths that the suite's grid seldom meets."""

import torch

from bitlathe_core.testing import _cache_cases, _decoder_cases
from bitlathe_core.testing._dense_cases import MatmulCase, ScaledMatmulCase
from bitlathe_core.testing._format2_cases import EncodedLinearCase
from bitlathe_core.testing._layer_cases import ExpertsCase
from bitlathe_core.testing._weight_cases import DequantizeCase, EmbeddingCase, LinearCase

F16, F32, E4M3 = torch.float16, torch.float32, torch.float8_e4m3fn


def linear(
    rows=3,
    shape=(70, 200),
    *,
    bits=4,
    group=64,
    dtype=F16,
    exact=False,
    bias=True,
    inputs="lossless",
):
    return LinearCase(bits, group, shape, dtype, F16, rows, exact, bias, inputs)


def encoded(encoding):
    return EncodedLinearCase(4, 16, (70, 200), F16, F16, 3, False, True, "lossless", encoding)


def attention(*sequences, heads=(5, 1), dim=40, window=None, extra="plain"):
    return _cache_cases.AttentionCase(F32, False, heads, dim, sequences, window, extra)


def recurrent():
    return _cache_cases.RecurrentCase(F32, False, (1, 2, 8, 40), 4, ((2, 4, 1), (0, 2, 0)))


def projection(rows):
    return _decoder_cases.ProjectCase(F32, False, rows, 100, (4,), 1)


def mixture(rows=9, bits=4):
    return _decoder_cases.ExpertsCase(F32, False, rows, bits, 2, "silu")


def experts(counts=(3, 0, 9, 1), shape=(70, 200), *, bits=4, dtype=F16, spare=2):
    return ExpertsCase(bits, 64, shape, dtype, F16, counts, spare)


def dequantize(shape=(70, 200)):
    return DequantizeCase(3, 32, shape, F16, F16)


def embedding():
    return EmbeddingCase(5, 32, (70, 200), F16, F16, 8)


def matmul(shape=(5, 24, 40), *, dtype=F16, batch=None, activation="gelu"):
    return MatmulCase(dtype, batch, shape, (False, True), True, activation)


def scaled(scheme="int8", shape=(5, 32, 64), *, inputs=None, per_row=True, dtype=F16):
    one = {"int8": torch.int8, "nvfp4": torch.float4_e2m1fn_x2}.get(scheme, E4M3)
    kind = scheme, inputs or (one, one), (per_row, per_row)
    return ScaledMatmulCase(*kind, dtype, shape, (False, True), dtype)
