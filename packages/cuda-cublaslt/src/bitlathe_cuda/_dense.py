"""`matmul` and `scaled_matmul` on cuBLASLt.

Each first asks for one fused kernel. If cuBLASLt has none, it asks for the bare 32-bit sums, and
finishes them in a second pass.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bitlathe_core.contract import Kernel, MatmulCall, Refusal, ScaledMatmulCall
from bitlathe_core.tensors import address
from bitlathe_cuda._compiler import Variant
from bitlathe_cuda._cublaslt import Plan, Product
from bitlathe_cuda._kernels import MAX_COUNT
from bitlathe_cuda._runtime import Gpu, lacks_capability
from bitlathe_cuda._signatures import ARGUMENTS, TYPES

_ACTIVATIONS = {"relu": torch.relu, "gelu": torch.nn.functional.gelu}

# The least compute capability and cuBLASLt version, and what K and N must be multiples of.
_SCHEMES = {
    "int8": (80, 120000, 4, 4),
    "fp8": (89, 120000, 16, 16),
    "mxfp8": (100, 120800, 32, 16),
    "nvfp4": (100, 120800, 32, 16),
}
_MAX_INT8_K = (2**31 - 1) // 128**2


def matmul(gpu: Gpu, call: MatmulCall) -> Kernel | Refusal:
    dtype, batch, sizes = call.dtype, call.batch or 1, (call.m, call.n, call.k)
    if max(*sizes, batch) > MAX_COUNT:
        return _too_large(max(*sizes, batch))
    shape = (call.m, call.n) if call.batch is None else (batch, call.m, call.n)
    bare = Product(*sizes, dtype, dtype, dtype, call.a_transposed, call.b_transposed, batch)

    bias_dtype = dtype if call.has_bias else None
    if fused := gpu.plan(bare._replace(bias_dtype=bias_dtype, gelu=call.activation == "gelu")):

        def run(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
            out = a.new_empty(shape)
            fused.run(a, b, out, bias)
            # cuBLASLt's own ReLU is reported to turn NaN into 0.
            return out.relu_() if call.activation == "relu" else out

        return Kernel("cuBLASLt", run)

    wide = torch.promote_types(dtype, torch.float32)
    if not (plan := gpu.plan(bare._replace(out_dtype=wide))):
        return _no_algorithm(gpu, bare)

    def run_in_two(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        out = a.new_empty(shape, dtype=wide)
        plan.run(a, b, out)
        if bias is not None:
            out += bias
        return (_ACTIVATIONS[call.activation](out) if call.activation else out).to(dtype)

    return Kernel("cuBLASLt, then torch", run_in_two)


def scaled_matmul(gpu: Gpu, call: ScaledMatmulCall) -> Kernel | Refusal:
    if refusal := _beyond_limits(gpu, call):
        return refusal
    scaling = _scaling(gpu, call)
    bare = Product(call.m, call.n, call.k, call.a_dtype, call.b_dtype, torch.float32)

    fused_bias = torch.bfloat16 if call.dtype == torch.float32 else call.dtype
    whole = bare._replace(out_dtype=call.dtype, bias_dtype=call.bias_dtype, scaling=scaling)
    if scaling and call.bias_dtype in (None, fused_bias) and (plan := gpu.plan(whole)):
        return _fused(call, plan, scaling)

    if call.scheme == "int8":
        bare = bare._replace(out_dtype=torch.int32)
    elif call.scheme != "fp8":  # a block's scale cannot be applied after the sum
        bare = bare._replace(scaling=scaling)
    if plan := gpu.plan(bare):
        return _then_rescale(gpu, call, plan, bare)
    return _no_algorithm(gpu, bare)


def _beyond_limits(gpu: Gpu, call: ScaledMatmulCall) -> Refusal | None:
    scheme = call.scheme
    capability, version, k_step, n_step = _SCHEMES[scheme]
    if gpu.capability < capability:
        return Refusal(f"{scheme} on {lacks_capability(gpu.capability, capability)}")
    if gpu.cublaslt_version < version:
        present, needed = (
            f"{v // 10000}.{v // 100 % 100}" for v in (gpu.cublaslt_version, version)
        )
        return Refusal(f"{scheme} with cuBLASLt {present}; it needs {needed} or later")
    if call.k % k_step or call.n % n_step:
        return Refusal(
            f"{scheme} with K = {call.k} and N = {call.n}; it needs multiples of {k_step} and "
            f"{n_step}, so pad with zeros"
        )
    if call.a_dtype == call.b_dtype == torch.float8_e5m2:
        return Refusal("float8_e5m2 times float8_e5m2; one of them must be float8_e4m3fn")
    if scheme == "int8" and call.k > _MAX_INT8_K:
        return Refusal(f"int8 with K = {call.k}; 32-bit sums can overflow above {_MAX_INT8_K}")
    largest = max(call.m, call.n, call.k)
    return _too_large(largest) if largest > MAX_COUNT else None


def _scaling(gpu: Gpu, call: ScaledMatmulCall) -> str | None:
    """The mode in which cuBLASLt can apply the scales, if there is one."""
    if call.scheme != "fp8":
        return None if call.scheme == "int8" else call.scheme
    if call.scale_a_shape == call.scale_b_shape == (1, 1):
        return "tensor"
    return "row" if gpu.capability == 90 and gpu.cublaslt_version >= 120900 else None


def _fused(call: ScaledMatmulCall, plan: Plan, scaling: str) -> Kernel:
    def run(
        a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, alpha: float
    ) -> Tensor:
        out = a.new_empty((call.m, call.n), dtype=call.dtype)
        scales = _lay_out_scales(call, scaling, scale_a, scale_b)
        plan.run(*_along_k(a, b), out, bias, scales, alpha)
        return out

    return Kernel(f"cuBLASLt {call.scheme}", run)


def _then_rescale(gpu: Gpu, call: ScaledMatmulCall, plan: Plan, bare: Product) -> Kernel:
    m, n = call.m, call.n
    steps = call.scale_a_shape != (1, 1), call.scale_b_shape != (1, 1)
    types = TYPES[bare.out_dtype], TYPES[call.bias_dtype or call.dtype], TYPES[call.dtype]
    blocks_per_row = -(-n // 256)
    blocks = blocks_per_row * min(m, -(-32 * gpu.multiprocessors // blocks_per_row))

    def run(
        a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, alpha: float
    ) -> Tensor:
        sums, out = (a.new_empty((m, n), dtype=dtype) for dtype in (bare.out_dtype, call.dtype))
        early = _lay_out_scales(call, bare.scaling, scale_a, scale_b) if bare.scaling else None
        plan.run(*_along_k(a, b), sums, scales=early)
        late = (None, None) if early else (scale_a, scale_b)
        arguments = ARGUMENTS["rescale"].pack(
            *map(address, (sums, *late, bias, out)), m, n, *steps, *types, alpha
        )
        gpu.function(Variant("rescale")).launch(gpu.stream(), blocks, 256, 0, arguments)
        return out

    return Kernel(f"cuBLASLt {call.scheme}, then rescale", run)


def _along_k(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of both with K contiguous, the only layout that narrow tensor cores all take."""
    return a.view(torch.uint8).contiguous(), b.view(torch.uint8).T.contiguous()


def _lay_out_scales(
    call: ScaledMatmulCall, scaling: str, scale_a: Tensor, scale_b: Tensor
) -> tuple[Tensor, Tensor]:
    if scaling == "tensor":
        return scale_a, scale_b
    if scaling == "row":
        rows, columns = scale_a.view(-1).expand(call.m), scale_b.view(-1).expand(call.n)
        return rows.contiguous(), columns.contiguous()
    a, b = scale_a.view(torch.uint8), scale_b.view(torch.uint8).T
    if scaling == "nvfp4":  # The hardware ignores a scale's sign, so a negative one becomes NaN.
        a, b = (scale.masked_fill(scale > 0x80, 0x7F) for scale in (a, b))
    return _in_tiles(a), _in_tiles(b)


def _in_tiles(scales: Tensor) -> Tensor:
    """Whole tiles of 128 x 4, in which [r, c] lies at `r % 32 * 16 + r // 32 * 4 + c`."""
    rows, blocks = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -blocks % 4, 0, -rows % 128))
    return padded.reshape(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).contiguous()


def _too_large(size: int) -> Refusal:
    return Refusal(f"a dimension of {size}; it takes up to {MAX_COUNT}")


def _no_algorithm(gpu: Gpu, product: Product) -> Refusal:
    sizes = f"{product.m} x {product.k} x {product.n}"
    return Refusal(f"cuBLASLt has no algorithm for {product.a_dtype}, {sizes}, on the {gpu.name}")
