"""The suite passes kernels that round as they may, and fails each kind of broken one."""

from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from bitlathe._backends.reference import ReferenceBackend
from bitlathe._backends.self_test import check_variant, self_test
from bitlathe_core.contract import STORED, Backend, Kernel, Layout, LinearCall, Refusal
from bitlathe_core.format import StoredWeight, WeightInfo, dequantize, unpack_codes
from bitlathe_core.testing import Conformance


@dataclass
class IntegerBackend(Backend):
    """Rounds blocks of activations to integers, as fast kernels do, and has one fault or none."""

    contract, name, devices, operations, priority = 1, "integer", ("cpu",), ("linear",), 1

    fault: str = ""
    block: int = 64
    top: int = 127

    def select(self, call):
        if self.fault == "refuses 3 bits" and call.weight.bits == 3:
            return Refusal("3 bits")
        if self.fault == "refuses all":
            return Refusal("no")
        results = []

        def run(x, parts, bias):
            results.append(self.linear(call, x, StoredWeight(*parts), bias))
            if self.fault == "reuses its output":
                return results[0].copy_(results[-1])
            return results[0 if self.fault == "stale result" else -1]

        return Kernel("integer", run, LossyLayout() if self.fault == "lossy layout" else STORED)

    def round(self, x):
        blocks = F.pad(x, (0, -x.shape[1] % self.block)).unflatten(1, (-1, self.block))
        step = blocks.abs().amax(-1, keepdim=True) / self.top
        if self.fault == "one scale per row":
            step = step.amax(1, keepdim=True)
        if self.fault == "float16 steps":
            step = step.half().float()
        if self.fault == "epsilon":
            step = step + 1e-12
        inverse = 1 / step
        if self.fault != "divides by zero":
            inverse = inverse.nan_to_num(posinf=0)
        whole = (
            (blocks * inverse).trunc() if self.fault == "truncates" else (blocks * inverse).round()
        )
        return whole.flatten(1)[:, : x.shape[1]], step.expand_as(blocks).flatten(1)[:, : x.shape[1]]

    def linear(self, call, x_in, stored, bias):
        fault, info = self.fault, call.weight
        x = x_in.reshape(-1, info.k).float().clone()
        if fault == "hides NaN":
            x = x.nan_to_num(0, 0, 0)
        if fault == "unsigned scales":
            stored = stored._replace(scales=stored.scales.abs())
        if fault == "short group takes its neighbour's scale" and info.k % info.group_length:
            stored = stored._replace(scales=stored.scales.clone())
            stored.scales[:, -1] = stored.scales[:, -2]
        w = dequantize(stored, info)
        if fault == "rounds the weight" and call.dtype != torch.float32:
            w = w.to(call.dtype).float()
        if not call.exact or fault == "ignores exact":
            whole, step = self.round(x)
            x = whole * step
            if fault == "saturates pairs" and info.k % 2 == 0:
                codes = unpack_codes(stored.codes, info.bits, info.k).float()
                pairs = (whole[0] * codes).unflatten(1, (-1, 2)).sum(-1)
                w = w * (32767 / pairs.abs().clamp_min(32767)).repeat_interleave(2, 1)
        if fault == "drops the last of 4099 terms" and info.k == 4099 and not call.exact:
            x[:, -1] = 0
        out = x @ w.T
        if fault == "16-bit sums":
            halves = zip(x.split(64, 1), w.split(64, 1), strict=True)
            out = sum((a @ b.T).to(call.dtype) for a, b in halves).float()
        if fault == "one value is 2% off" and call.rows == 261 and not call.exact:
            out[-1, -1] *= 1.02
        if fault == "skips row 8 at 5 bits" and (call.rows, info.bits) == (9, 5):
            out[8] = 0
        if fault == "spreads NaN":
            out = out + 0 * out.sum()
        if fault == "reads past x":
            out = out + 0 * x_in.as_strided((x.numel() + 1,), (1,))[-1]
        if bias is not None and not (fault == "no bias in float16" and x_in.dtype == torch.half):
            out = out + bias
        if fault == "writes to x":
            x_in.zero_()
        out = out if fault == "returns float32" else out.to(call.dtype)
        return out if fault == "flattens" else out.view(*x_in.shape[:-1], info.n)


class LossyLayout(Layout):
    name = "lossy"

    def pack(self, weight, info):
        return weight.codes, weight.scales.half().to(info.scale_dtype), weight.offsets

    def unpack(self, parts, info):
        return StoredWeight(*parts)


class Linear(Conformance):
    operations = ("linear",)


def run_suite(suite, backend):
    suite.test_declarations(backend)
    for case in suite.cases():
        suite.test_case(backend, case)


@pytest.mark.parametrize(
    "backend",
    [
        IntegerBackend(),
        IntegerBackend("rounds the weight", block=128),
        IntegerBackend(block=32, top=100),
    ],
    ids=str,
)
def test_allowed_rounding_passes_the_suite_and_the_self_test(backend):
    run_suite(Linear(), backend)
    self_test(backend, torch.device("cpu"))


@pytest.mark.parametrize("cause", ["", "rows", "neighbours", "threads"])
def test_a_promise_of_batch_invariance_is_checked(cause, pytestconfig):
    class Promising(IntegerBackend):
        batch_invariant = ("linear",)

        def select(self, call):
            def run(x, parts, bias):
                out = x[:, :1].repeat(1, call.weight.n)
                differs = {
                    "rows": len(x) == 3,
                    "neighbours": bool(x.isnan().any()),
                    "threads": torch.get_num_threads() > 2,
                }
                return out * (1 + 2**-23) if differs.get(cause) else out

            return Kernel("promising", run)

    with pytest.raises(AssertionError, match="values differ") if cause else nullcontext():
        Linear().test_batch_invariance(Promising(), pytestconfig)


@pytest.mark.parametrize("bits", range(1, 9))
def test_the_self_test_lets_a_kernel_round_weights_to_bfloat16(bits):
    seen = []

    class Bfloat16Backend(IntegerBackend):
        def select(self, call):
            def run(x, parts, bias):
                seen.append(dequantize(StoredWeight(*parts), call.weight).float())
                return F.linear(x, seen[-1].bfloat16().float(), bias)

            return Kernel("bfloat16", run, STORED)

    info = WeightInfo(64, 256, bits, 64, torch.float16)
    backend, call = (
        Bfloat16Backend(),
        LinearCall(torch.device("cpu"), torch.float32, 99, info, False),
    )
    check_variant(backend, call, backend.select(call), experts=False)
    (weight,) = seen
    assert torch.equal(weight, weight.bfloat16().float())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("drops the last of 4099 terms", "is wrong in"),
        ("one value is 2% off", "is wrong in 1 of"),
        ("skips row 8 at 5 bits", r"from \[8, "),
        ("short group takes its neighbour's scale", "is wrong in"),
        ("unsigned scales", "is wrong in"),
        ("saturates pairs", "is wrong in"),
        ("16-bit sums", "is wrong in"),
        ("ignores exact", "is wrong in|relative error"),
        ("truncates", "is wrong in|relative error"),
        ("one scale per row", "is wrong in"),
        ("float16 steps", "is wrong in"),
        ("epsilon", "is wrong in"),
        ("divides by zero", "The first is nan"),
        ("no bias in float16", "is wrong in"),
        ("hides NaN", "hid a NaN"),
        ("spreads NaN", "The first is nan"),
        ("reads past x", "The first is nan"),
        ("stale result", "is wrong in"),
        ("reuses its output", "is wrong in"),
        ("writes to x", "changed its inputs"),
        ("returns float32", "in place of"),
        ("flattens", "in place of"),
        ("lossy layout", "does not keep the scales"),
        ("refuses 3 bits", "refused within its limits: 3 bits"),
    ],
)
def test_a_broken_linear_fails(fault, message):
    with pytest.raises(AssertionError, match=message):
        run_suite(Linear(), IntegerBackend(fault))


def test_declared_limits_allow_refusals_but_not_of_everything():
    class Limited(Linear):
        def may_refuse(self, call):
            return True

    suite = Limited()
    case = next(case for case in suite.cases() if case.bits == 3)
    suite.test_case(IntegerBackend("refuses 3 bits"), case)
    with pytest.raises(AssertionError, match="refuses every"):
        run_suite(suite, IntegerBackend("refuses all"))


def test_an_offered_operation_cannot_be_left_untested():
    with pytest.raises(AssertionError, match="it offers"):
        Linear().test_declarations(ReferenceBackend())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("one code is off", "passed over a nearer code"),
        ("padding", "set padding bits"),
        ("does not search", "improved on nothing"),
        ("starts from a wider grid", "made groups worse"),
        ("writes to the values", "changed its inputs"),
    ],
)
def test_a_broken_quantize_fails(fault, message):
    class Broken(ReferenceBackend):
        operations = ("quantize",)

        def select(self, call):
            kernel, info = super().select(call), call.weight

            def run(values, importance, scales, offsets):
                if fault == "starts from a wider grid":
                    scales.mul_(3)
                if fault == "does not search":
                    importance = importance * torch.nan
                codes = kernel.run(values, importance, scales, offsets)
                if fault == "one code is off":
                    codes[0, 0] ^= 1
                if fault == "padding" and info.k * info.bits % 8:
                    codes[:, -1] |= 0x80
                if fault == "writes to the values":
                    values.zero_()
                return codes

            return Kernel("broken", run)

    class Suite(Conformance):
        operations = ("quantize",)

    with pytest.raises(AssertionError, match=message):
        run_suite(Suite(), Broken())


@pytest.mark.parametrize("operation", sorted({*ReferenceBackend.operations} - {"quantize"}))
def test_one_wrong_last_value_fails_in_every_operation(operation):
    class Broken(ReferenceBackend):
        operations = (operation,)

        def select(self, call):
            kernel = super().select(call)

            def run(*arguments):
                result = kernel.run(*arguments)
                out = (result.output if operation == "decode" else result).contiguous()
                if out.numel() > 1000 and out.is_floating_point():
                    out.view(-1)[-1] *= 1.02
                return result._replace(output=out) if operation == "decode" else out

            return Kernel("broken", run)

    class Suite(Conformance):
        operations = (operation,)

    with pytest.raises(AssertionError, match="is wrong in 1 of"):
        run_suite(Suite(), Broken())
