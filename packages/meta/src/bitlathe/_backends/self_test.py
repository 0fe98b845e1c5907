"""The small calls that a backend must get right before it is trusted.

A few run when it starts. Each variant of a kernel gets one more when it is first chosen: the
caller's own call, made smaller.

The values are extreme, to catch sums that saturate or overflow, and follow from their positions,
so no random state is used. Activations are -m, 0 or m, which rounding to integers keeps. Expected
values are computed on the CPU, from so few bits that float32 holds each sum.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from bitlathe._backends import decode_self_test
from bitlathe_core.contract import (
    SCALE_BLOCKS,
    Backend,
    Call,
    DequantizeCall,
    EmbeddingCall,
    Kernel,
    LinearCall,
    MatmulCall,
    MulCall,
    Parts,
    QuantizeCall,
    ScaledMatmulCall,
)
from bitlathe_core.decoder import DecodeCall
from bitlathe_core.errors import BitlatheError
from bitlathe_core.format import FLOAT_DTYPES, StoredWeight, WeightInfo, join_levels, pack_codes

M, N, K = 32, 64, 256

_PERIOD = 67
"""Rows repeat after this many, which keeps large tests cheap. No tile is a multiple of it."""
_MOST_OUTPUTS, _MOST_ROWS = 8192, 161
"""Enough for the largest tiles, and for every backend's many-row kernel."""
_MOST_VALUES = 1 << 24
"""In a weight or an operand. A kernel that only larger calls reach goes untested."""


class WrongResult(BitlatheError):
    """A kernel failed the self-test."""


def self_test(backend: Backend, device: torch.device) -> int:
    """Raises if a kernel fails, or if all are refused. Returns how many calls ran."""
    count, refusals = 0, []
    for alternatives in _first_calls(torch.empty(0, device=device).device):
        for call in alternatives:
            if call.operation not in backend.operations:
                break
            if isinstance(answer := backend.select(call), Kernel):
                _CHECKS[type(call)](call, answer)
                count += 1
                break
            refusals.append(answer)
    if refusals and not count:
        raise WrongResult(f"it refused every call, the first with: {refusals[0].reason}")
    return count


def variant_of(call: Call, kernel: Kernel) -> Hashable | None:
    """What calls have in common if one test stands for them all. None if there is no test."""
    traits: tuple[object, ...]
    if isinstance(call, LinearCall | EmbeddingCall | DequantizeCall):
        info = call.weight
        size = min(info.n, _MOST_OUTPUTS).bit_length()
        traits = call.dtype, info._replace(n=size, k=math.gcd(info.k, 64)), info.groups == 1
        if isinstance(call, LinearCall):
            traits += call.exact, call.rows == 1, call.rows > 128
    elif isinstance(call, MatmulCall):
        traits = (replace(call, m=min(call.m, 2), n=0, k=0, batch=call.batch and 1),)
    elif isinstance(call, ScaledMatmulCall):
        shapes = {
            name: getattr(call, name) == (1, 1) for name in ("scale_a_shape", "scale_b_shape")
        }
        traits = tuple((vars(call) | shapes | {"m": 0, "n": 0, "k": 0}).values())
    elif isinstance(call, MulCall):
        traits = (call,)
    elif isinstance(call, DecodeCall):
        traits = call.dtype, call.exact, call.program.cache.dtype, frozenset(call.program.kinds)
    else:
        return None
    return call.operation, call.device, kernel.name, traits


def check_variant(backend: Backend, call: Call, kernel: Kernel, experts: bool) -> None:
    """Runs the smallest call like `call` that gets this kernel, and raises if that is wrong.

    `experts` tests the kernel's `run_experts` in place of its `run`.
    """
    if isinstance(call, DecodeCall):
        decode_self_test.check(backend, call)
        return
    check: Any = _experts if experts else _CHECKS[type(call)]
    for smaller in _smaller(call):
        answer = backend.select(smaller)
        if isinstance(answer, Kernel) and answer.name == kernel.name:
            check(smaller, answer)
            return


def common_calls(device: torch.device) -> Iterator[Call]:
    """`linear` in each dtype, with few and many rows, and with a whole and a ragged K.

    Also each kind of operation of `decode`.
    """
    yield from decode_self_test.common_calls(device)
    for dtype, (rows, k) in product(FLOAT_DTYPES, ((1, K), (1, K + 13), (M, K), (_MOST_ROWS, K))):
        yield LinearCall(device, dtype, rows, WeightInfo(N, k, 4, 64, torch.float16), False)


def _first_calls(device: torch.device) -> Iterator[Iterable[Call]]:
    """For each test at the start, the calls to offer until the backend takes one."""
    for bits, rows in product(range(1, 9), (1, M)):
        exact = (bits + rows) % 4 == 3
        yield (
            LinearCall(device, dtype, rows, info, either)
            for either in (exact, not exact)
            for dtype, info in _weights(bits)
        )
    for kind, bits in product((EmbeddingCall, DequantizeCall), (3, 4)):
        yield (kind(device, dtype, info) for dtype, info in _weights(bits))
    yield (QuantizeCall(device, info) for _, info in _weights(3))
    yield (
        MatmulCall(device, dtype, None, M, N, K, False, transposed, has_bias, None)
        for has_bias, transposed, dtype in product((True, False), (True, False), FLOAT_DTYPES)
    )
    for scheme, narrow in (("int8", torch.int8), ("fp8", torch.float8_e4m3fn)):
        fields: Any = scheme, narrow, narrow, M, N, K, False, True, (1, 1), (1, 1), None
        yield (ScaledMatmulCall(device, dtype, *fields) for dtype in FLOAT_DTYPES)
    yield (MulCall(device, dtype, dtype, dtype) for dtype in FLOAT_DTYPES)


def _weights(bits: int) -> Iterator[tuple[torch.dtype, WeightInfo]]:
    """The dtypes of x and the kinds of weight to offer a backend, the commonest first."""
    scale_dtypes = torch.float16, torch.bfloat16, torch.float32
    for group, scales, dtype in product((64, 32, 128, None, 16), scale_dtypes, FLOAT_DTYPES):
        yield dtype, WeightInfo(N, K, bits, group, scales)


def _smaller(call: Any) -> Iterator[Call]:
    """Like calls, from the cheapest to the call itself. Each size stays as ragged as it was."""
    if isinstance(call, MulCall):
        yield call
    elif isinstance(call, MatmulCall | ScaledMatmulCall):
        sizes: Any = {"m": _shrink(call.m, M), "n": _shrink(call.n, N), "k": _shrink(call.k, K)}
        if isinstance(call, MatmulCall):
            yield replace(call, batch=call.batch and min(call.batch, 2), **sizes)
        else:
            blocks = -(-sizes["k"] // SCALE_BLOCKS.get(call.scheme, sizes["k"]))
            a = min(call.scale_a_shape[0], sizes["m"]), blocks
            b = blocks, min(call.scale_b_shape[1], sizes["n"])
            yield replace(call, scale_a_shape=a, scale_b_shape=b, **sizes)
    else:
        info, rows = call.weight, getattr(call, "rows", 1)
        k = _shrink(info.k, math.lcm(K, info.group_length if info.groups > 1 else 1))
        n = _shrink(info.n, _MOST_OUTPUTS if isinstance(call, LinearCall) else 2 * N)
        few = min(rows, _MOST_ROWS)
        for size in dict.fromkeys([(few, n, k), (few, n, info.k), (rows, info.n, info.k)]):
            if max(size[0] * size[1], size[0] * size[2], size[1] * size[2]) <= _MOST_VALUES:
                weight = _with_short_table(info._replace(n=size[1], k=size[2]))
                changes = {"rows": size[0]} if isinstance(call, LinearCall) else {}
                yield replace(call, weight=weight, **changes)


def _with_short_table(info: WeightInfo) -> WeightInfo:
    """With entries of 8 bits, which a kernel's rounding keeps, and of the size of centred codes."""
    if (table := info.encoding.table) is None:
        return info
    largest = max(map(abs, table))
    is_short = largest <= 127 and all(value == round(value) for value in table)
    table = tuple(
        round(v if is_short else v / largest * 127) * 2.0 ** (info.bits - 8) for v in table
    )
    return info.encoded(info.encoding._replace(table=table))


def _shrink(size: int, least: int) -> int:
    return min(size, least + size % math.gcd(least, 128))


def _linear(call: LinearCall, kernel: Kernel) -> None:
    info = call.weight
    parts, w = _weight(info, kernel, call.device)
    x, bias = _signs(call.rows, info.k) * 0.375, _bias(min(info.n, _PERIOD))
    got = kernel.run(_put(x, call), parts, _put(_repeated(bias, info.n), call))
    _compare(call, kernel, got, _repeated((x @ w.T + bias).T, info.n).T)


def _experts(call: LinearCall, kernel: Kernel) -> None:
    """Half of the rows go through an expert of zeros, none through the next, and the rest last."""
    assert kernel.run_experts is not None
    info, half = call.weight, call.rows // 2
    parts, w = _weight(info, kernel, call.device)
    zeros, _ = _weight(info, kernel, call.device, zeros=True)
    x = _signs(call.rows, info.k) * 0.375
    ends = torch.tensor([half, half, call.rows], dtype=torch.int32, device=call.device)
    got = kernel.run_experts(_put(x, call), ends, [zeros, zeros, parts])
    x[:half] = 0
    _compare(call, kernel, got, _repeated(w @ x.T, info.n).T)


def _embedding(call: EmbeddingCall, kernel: Kernel) -> None:
    parts, w = _weight(call.weight, kernel, call.device)
    indices = torch.tensor([-1, 0, 17, 17], device="cpu") % call.weight.n
    _compare(call, kernel, kernel.run(indices.to(call.device), parts), w[indices % _PERIOD])


def _dequantize(call: DequantizeCall, kernel: Kernel) -> None:
    parts, w = _weight(call.weight, kernel, call.device)
    _compare(call, kernel, kernel.run(parts), _repeated(w, call.weight.n))


def _quantize(call: QuantizeCall, kernel: Kernel) -> None:
    """Values that lie on their min-max grid, which no search can improve on."""
    info, codes = call.weight, _bytes(N, K) >> 5
    codes[:, ::16], codes[:, 1::16] = 0, 7
    scales = torch.full((N, info.groups), 0.25, dtype=info.scale_dtype, device=call.device)
    values, offsets = _put(codes.float() / 4 - 1, call, torch.float32), scales * -4
    got = kernel.run(values, torch.ones_like(values[0]), scales, offsets)
    kept = (scales == 0.25).all() and (offsets == -1).all()
    if not (kept and torch.equal(got.cpu(), pack_codes(codes, 3))):
        raise WrongResult(f"kernel {kernel.name} moved values off their grid for {call}")


def _matmul(call: MatmulCall, kernel: Kernel) -> None:
    a, b = _signs(call.m, call.k) / 2, _bytes(call.n, call.k).float().T
    if call.batch is not None:
        a, b = torch.stack([a, -a][: call.batch]), torch.stack([b, b / 2][: call.batch])
    bias = _bias(call.n) * call.has_bias
    operands = _matrix(a, call, call.a_transposed), _matrix(b, call, call.b_transposed)
    got = kernel.run(*operands, _put(bias, call) if call.has_bias else None)
    want = a @ b + bias
    if call.activation:
        want = want.relu() if call.activation == "relu" else torch.nn.functional.gelu(want)
    _compare(call, kernel, got, want)


def _scaled_matmul(call: ScaledMatmulCall, kernel: Kernel) -> None:
    largest = {"int8": 127, "nvfp4": 6}.get(call.scheme, 448)
    a, b = _signs(call.m, call.k), _signs(call.n, call.k)

    def narrow(signs: Tensor, dtype: torch.dtype) -> Tensor:
        if call.scheme != "nvfp4":
            return (signs * largest).to(dtype).view(torch.uint8)
        codes = ((signs != 0) * 7 + (signs < 0) * 8).to(torch.uint8)
        return codes[:, 0::2] | codes[:, 1::2] << 4

    a_in = _matrix(narrow(a, call.a_dtype), call, call.a_transposed, torch.uint8)
    b_in = _matrix(narrow(b, call.b_dtype).T, call, call.b_transposed, torch.uint8)
    scale_a, scale_b = (
        2 ** (_bytes(rows + 2, columns)[2:] % 3 - 0.0).float() / 8
        for rows, columns in (call.scale_a_shape, call.scale_b_shape)
    )
    kinds = {"mxfp8": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}
    scales = (_put(it, call, kinds.get(call.scheme, torch.float32)) for it in (scale_a, scale_b))
    bias = _bias(call.n) * (call.bias_dtype is not None)
    bias_in = _put(bias, call, call.bias_dtype) if call.bias_dtype else None
    alpha = 2.0 ** (6 - 2 * largest.bit_length())
    got = kernel.run(a_in.view(call.a_dtype), b_in.view(call.b_dtype), *scales, bias_in, alpha)
    block = torch.arange(call.k, device="cpu") // SCALE_BLOCKS.get(call.scheme, call.k)
    want = (a * scale_a[:, block]) @ (b.T * scale_b[block]) * (alpha * largest**2) + bias
    _compare(call, kernel, got, want)


def _mul(call: MulCall, kernel: Kernel) -> None:
    def forms(dtype: torch.dtype | None, values: Tensor) -> list[Any]:
        if dtype is None:
            return [3, 3.0, True, 3j]
        return [values.to(dtype), values.flatten()[0].to(dtype)]

    # Whether an operand is a number or has no dimensions takes part in type promotion.
    values = _bytes(9, N)[2:] % 8 + 1
    for a, b in product(forms(call.a_dtype, values), forms(call.b_dtype, values[1])):
        if torch.result_type(a, b) == call.dtype:
            got = kernel.run(*(x.to(call.device) if torch.is_tensor(x) else x for x in (a, b)))
            wide = [torch.as_tensor(x, device="cpu").to(torch.complex64) for x in (a, b)]
            _compare(call, kernel, got, wide[0] * wide[1])
            return


_CHECKS: dict[type[Call], Any] = {
    LinearCall: _linear,
    EmbeddingCall: _embedding,
    DequantizeCall: _dequantize,
    QuantizeCall: _quantize,
    MatmulCall: _matmul,
    ScaledMatmulCall: _scaled_matmul,
    MulCall: _mul,
}


@cache
def _pattern() -> Tensor:
    index = torch.arange(N * K + 27, device="cpu")
    return (index * (index + 12_345) % 65_521).to(torch.uint8)


def _bytes(rows: int, columns: int) -> Tensor:
    """The first row is all 255, and the second all 0."""
    values = _repeated(_pattern(), rows * columns).view(rows, columns)
    values[:1], values[1:2] = 255, 0
    return values


def _signs(rows: int, columns: int) -> Tensor:
    """-1, 0 and 1. The first row is all 1."""
    signs = (_bytes(rows + 1, columns)[1:] % 3).float() - 1
    signs[0] = 1
    return signs


def _bias(n: int) -> Tensor:
    return _bytes(3, n)[2].float() / 4 - 32


def _repeated(rows: Tensor, count: int) -> Tensor:
    """A new tensor of `count` rows: these, over and over."""
    return torch.cat([rows] * -(-count // len(rows)))[:count]


def _weight(
    info: WeightInfo, kernel: Kernel, device: torch.device, zeros: bool = False
) -> tuple[Parts, Tensor]:
    """A weight in the kernel's layout, and the values of one period of its rows."""
    pattern = _bytes(min(info.n, _PERIOD), info.k)
    codes = pattern >> (8 - info.bits)
    table, zero, block_groups = info.encoding
    # Powers of two, so that bfloat16 holds every value: a kernel may round the weights to it.
    choices = torch.tensor((-4, -2, -1, 0, 1, 2, 4), dtype=torch.int8, device="cpu")
    multiples = choices[pattern[:, : info.groups].int() % len(choices)] * (not zeros)
    block = torch.arange(info.groups, device="cpu") // (block_groups or info.groups)
    halvings = pattern[:, : info.blocks] % 2 if block_groups else pattern[:, :1] * 0
    factors = 2.0 ** (2 - info.bits - halvings.float())
    scales = multiples * factors[:, block]
    centre = zero if zero is not None else 2 ** (info.bits - 1) if table is None else 1
    levels = codes.float() if table is None else torch.tensor(table, device="cpu")[codes.int()]
    values = (levels.float() - centre) * scales.repeat_interleave(info.group_length, 1)[:, : info.k]
    stored_scales, offsets = (
        join_levels(multiples, (factors * times).to(info.scale_dtype))
        if block_groups
        else (scales * times).to(info.scale_dtype)
        for times in (1, -centre)
    )
    parts = pack_codes(codes, info.bits), stored_scales, offsets if zero is None else offsets[:, :0]
    stored = StoredWeight(*(_repeated(part, info.n).to(device) for part in parts))
    return kernel.layout.pack(stored, info), values


def _put(tensor: Tensor, call: Any, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.to(dtype or call.dtype, copy=True).contiguous().to(call.device)


def _matrix(
    values: Tensor, call: Call, transposed: bool, dtype: torch.dtype | None = None
) -> Tensor:
    return _put(values.mT, call, dtype).mT if transposed else _put(values, call, dtype)


def _compare(call: Any, kernel: Kernel, got: Tensor, want: Tensor) -> None:
    if got.shape != want.shape or got.dtype != call.dtype:
        raise WrongResult(
            f"kernel {kernel.name} returned {got.dtype} {list(got.shape)} in place of "
            f"{call.dtype} {list(want.shape)} for {call}"
        )
    values, size = got.cpu().to(want.dtype), want.abs()
    allowed = (size + size.mean()) * (2e-3 if call.dtype.itemsize > 2 else 1e-2)
    right = (values - want).abs() <= allowed
    if not right.all():
        raise WrongResult(
            f"kernel {kernel.name} returned {values[~right][0].item():.6g} in place of "
            f"{want[~right][0].item():.6g} at {(~right).nonzero()[0].tolist()} for {call}"
        )
