"""The suite once more, through the public operators, on every ready backend.

Strides, `perm` and empty inputs are dealt with in front of the kernels, so only this meets them.
"""

import numpy as np
import pytest
import torch

import bitlathe
from bitlathe._backends.choice import choose
from bitlathe._backends.registry import ready_backend
from bitlathe._operators.embedding import embedding
from bitlathe_core.contract import Backend, Kernel
from bitlathe_core.format import FLOAT_DTYPES, unpack_codes
from bitlathe_core.testing import Conformance

READY = [status.name for status in bitlathe.backends() if status.state == "ready"]


def every_other(tensor):
    """The same values, two elements apart."""
    if tensor is None:
        return None
    data = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return torch.stack([torch.ones_like(data), data], -1)[..., 1].view(tensor.dtype)


def by_columns(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


class Public(Backend):
    """Passes each call to a public operator under `use`, in one of several disguises."""

    contract = 1

    def __init__(self, name, seed):
        self.name, self.inner = name, ready_backend(name)
        self.rng = np.random.default_rng(seed)

    def select(self, call):
        with bitlathe.use(self.name):
            kernel = choose(type(call), *vars(call).values())

        def run(*arguments):
            with bitlathe.use(self.name):
                return getattr(self, call.operation)(call, *arguments)

        return Kernel(kernel.name, run)

    def weight(self, call, parts):
        """The weight, with a random `perm` or none, and the input column of each stored one."""
        info = call.weight
        perm = torch.from_numpy(self.rng.permutation(info.k)).to(call.device)
        if self.rng.random() < 0.5:
            perm = None
        w = bitlathe.QuantizedWeight.from_codes(
            by_columns(unpack_codes(parts[0], info.bits, info.k)),
            every_other(parts[1]),
            by_columns(parts[2]),
            bits=info.bits,
            group_size=info.group_size,
            perm=None if perm is None else perm.int(),
        )
        return w, slice(None) if perm is None else perm

    def linear(self, call, stored_x, parts, bias):
        w, columns = self.weight(call, parts)
        x = torch.empty_like(stored_x)
        x[..., columns] = stored_x
        x = (every_other, by_columns, torch.clone)[self.rng.integers(3)](x)
        assert bitlathe.explain(bitlathe.linear, x, w, exact=call.exact).backend == self.name
        return bitlathe.linear(x, w, every_other(bias), exact=call.exact)

    def embedding(self, call, indices, parts):
        w, columns = self.weight(call, parts)
        return embedding(every_other(indices), w, call.dtype)[:, columns].contiguous()

    def dequantize(self, call, parts):
        w, columns = self.weight(call, parts)
        return w.dequantize(call.dtype)[:, columns].contiguous()

    def strided(self, tensors):
        return [every_other(x) if self.rng.random() < 0.5 else x for x in tensors]

    def matmul(self, call, *tensors):
        return bitlathe.matmul(*self.strided(tensors), activation=call.activation)

    def scaled_matmul(self, call, *arguments):
        *tensors, alpha = arguments
        return bitlathe.scaled_matmul(*self.strided(tensors), out_dtype=call.dtype, alpha=alpha)

    def mul(self, call, a, b):
        return bitlathe.mul(a, b)


def device_of(name):
    return torch.empty(0, device=(*ready_backend(name).devices, "cpu")[0]).device


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        pairs = []
        for name in READY:
            backend, device = ready_backend(name), device_of(name)
            # No public function takes a grid to improve; tests/quality has `quantize_weight`.
            # Nor does one take a program; tests/decoder has the models that make one.
            operations = tuple(it for it in backend.operations if it not in ("quantize", "decode"))
            suite = type("Suite", (Conformance,), {"operations": operations})
            # The kernels have met every case, so a third of them is enough for what lies in front.
            full = metafunc.config.getoption("--full")
            # Refusals are judged by the backend's own run of the suite, which has its limits.
            pairs += [
                (name, case)
                for case in suite.cases(full)[:: 1 if full else 3]
                if isinstance(backend.select(case.call(device)), Kernel)
            ]
        metafunc.parametrize(("name", "case"), pairs, ids=str)


def test_the_backends_that_are_always_installed_take_part():
    assert {"cpu", "reference"} <= set(READY)


def test_case(name, case):
    device = device_of(name)
    case.check(Public(name, case.generator()).select(case.call(device)), device)


@pytest.mark.parametrize("name", READY)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
class TestEdges:
    @pytest.fixture(autouse=True)
    def bound(self, name):
        with bitlathe.use(name), device_of(name):
            yield

    def ones(self, n, k):
        groups = torch.ones(n, -(-k // 64))
        codes = torch.zeros(n, k, dtype=torch.uint8)
        return bitlathe.QuantizedWeight.from_codes(codes, groups, groups, bits=4, group_size=64)

    @pytest.mark.parametrize(
        ("leading", "n", "k"), [((0,), 7, 64), ((2, 0), 7, 64), ((3,), 0, 64), ((3,), 7, 0)]
    )
    def test_empty_work(self, dtype, leading, n, k):
        x, bias = torch.ones(*leading, k, dtype=dtype), torch.arange(n).to(dtype)
        expected = bias.expand(*leading, n)
        torch.testing.assert_close(bitlathe.linear(x, self.ones(n, k), bias), expected)
        torch.testing.assert_close(bitlathe.matmul(x, x.new_ones(k, n), bias), expected)
        torch.testing.assert_close(bitlathe.mul(x, 2), x + x)

    def test_expanded_inputs(self, dtype):
        x = torch.tensor([[1.0], [-2.0]], dtype=dtype).expand(3, 2, 64)
        bias = torch.tensor(4, dtype=dtype).expand(16)
        expected = torch.tensor([[68], [-124]], dtype=dtype).expand(3, 2, 16)
        torch.testing.assert_close(bitlathe.linear(x, self.ones(16, 64), bias), expected)
        b = x.new_ones(1).expand(64, 16)
        torch.testing.assert_close(bitlathe.matmul(x, b, bias), expected)
