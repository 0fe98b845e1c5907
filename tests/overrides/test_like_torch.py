"""With overrides installed, torch behaves as it does without them, which is the oracle here."""

import itertools
import operator
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import bitlathe
from bitlathe_core.overrides import Override, install

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.half, torch.bfloat16, torch.float]
DTYPES += [torch.double, torch.cfloat]
NUMBERS = [True, 3, -7, 2**40, 2**63 + 5, 0.1, -0.0, 70000.5, 1e300, float("nan"), 2j]
OPERATORS = [
    *("mul.Tensor", "mul.out", "mul_.Tensor", "add.Tensor", "div.Tensor_mode"),
    *("remainder.Tensor", "copysign.Tensor", "_to_copy", "copy_"),
]


def outcome(function):
    """All that a caller can see of a call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function()
            seen = (result.dtype, result.shape, result.stride(), repr(result.tolist()))
        except Exception as error:
            seen = (type(error), str(error))
    return seen, [str(warning.message) for warning in caught]


def declining():
    def never(*args, **kwargs):
        raise AssertionError("a declined override ran")

    overrides = [Override(f"aten::{op}", "CPU", never, lambda *a, **k: False) for op in OPERATORS]
    return install(overrides, owner="test")


def forwarding():
    impls = {"mul.Tensor": torch.mul, "mul.out": torch.mul, "mul_.Tensor": torch.Tensor.mul_}
    return install([Override(f"aten::{op}", "CPU", f) for op, f in impls.items()], owner="test")


def naive():
    """Kernels that check nothing, as a vendor's might."""

    def mul_out(a, b, *, out):
        for index in itertools.product(*map(range, out.shape)):
            out[index] = a.expand(out.shape)[index].item() * b.expand(out.shape)[index].item()
        return out

    impls = {"mul.out": mul_out, "mul_.Tensor": lambda a, b: mul_out(a, b, out=a)}
    return install([Override(f"aten::{op}", "CPU", f) for op, f in impls.items()], owner="test")


def assert_like_torch(overriding, calls):
    for call in calls:
        outcome(call)  # uses up the warnings that torch gives only once
    expected = [outcome(call) for call in calls]
    with overriding():
        assert [outcome(call) for call in calls] == expected


@pytest.mark.parametrize("overriding", [declining, forwarding])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "function",
    [
        torch.mul,
        lambda a, b: torch.mul(b, a),
        lambda a, b: a.clone().mul_(b),
        lambda a, b: torch.mul(a, b, out=torch.empty(0)),
        lambda a, b: torch.add(a, b, alpha=2),
        lambda a, b: torch.div(a, b, rounding_mode="floor"),
        operator.mod,
        torch.copysign,
    ],
)
def test_numbers_zero_dimensional_tensors_and_mixed_dtypes(overriding, dtype, function):
    def tensors(dtype):
        return [torch.tensor([1.3, 5, 100]).to(dtype), torch.tensor(3.3).to(dtype)]

    others = NUMBERS + [tensor for other in DTYPES for tensor in tensors(other)]
    pairs = itertools.product(tensors(dtype), others)
    assert_like_torch(overriding, [lambda a=a, b=b: function(a, b) for a, b in pairs])


@pytest.mark.parametrize("overriding", [declining, forwarding])
def test_two_numbers(overriding):
    pairs = itertools.product(NUMBERS, NUMBERS)
    assert_like_torch(overriding, [lambda a=a, b=b: torch.mul(a, b) for a, b in pairs])


@pytest.mark.parametrize("overriding", [declining, forwarding, naive])
def test_destinations(overriding):
    def values():
        return torch.arange(1.0, 7).reshape(2, 3)

    def into(out):
        assert torch.mul(values(), values(), out=out) is out
        return out if out._base is None else out._base

    def overlapping():
        x = torch.arange(6.0)
        return x[1:].mul_(x[:-1])

    def squared_in_place():
        x = values()
        return x.mul_(x)

    calls = [
        lambda: into(torch.zeros(2, 6)[:, ::2]),
        lambda: into(torch.zeros(3, 2).T),
        lambda: into(torch.zeros(0)),
        lambda: into(torch.zeros(5)),
        lambda: into(torch.zeros(2, 3, dtype=torch.double)),
        lambda: into(torch.zeros(2, 3, dtype=torch.half)),
        lambda: into(torch.zeros(2, 3, dtype=torch.int32)),
        lambda: into(torch.zeros(3).expand(2, 3)),
        lambda: values().mul_(values()[0]),
        lambda: values()[0].mul_(values()),
        lambda: values().int().mul_(values()),
        lambda: values().int().mul_(0.5),
        overlapping,
        squared_in_place,
    ]
    assert_like_torch(overriding, calls)


def test_regular_destinations_do_reach_the_override():
    x = torch.ones(2, 3)
    with bitlathe.override("aten::mul.out", "CPU", lambda a, b, out: out.fill_(7)):
        for out in (torch.zeros(2, 6)[:, ::2], torch.zeros(2, 3, dtype=torch.double), x):
            assert torch.mul(x, torch.ones(3), out=out).eq(7).all()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("mul.Tensor", torch.mul),
        ("mul_.Tensor", torch.Tensor.mul_),
        ("mul.out", lambda a, b: torch.mul(a, b, out=torch.empty(2))),
        ("where.self", lambda a, b: torch.where(a > 0, a, b)),
    ],
)
def test_shapes_that_do_not_broadcast_raise_before_the_override_runs(name, call):
    ran = []

    def overriding():
        return bitlathe.override(f"aten::{name}", "CPU", lambda *args, **kwargs: ran.append(args))

    assert_like_torch(overriding, [lambda: call(torch.ones(2), torch.ones(3))])
    assert not ran


def test_a_declined_call_keeps_the_type_of_torchs_exception():
    def overriding():
        return bitlathe.override("aten::index_select", "CPU", id, when=lambda *args: False)

    assert_like_torch(overriding, [lambda: torch.ones(2).index_select(0, torch.tensor([5]))])


def numpy_mul(calls):
    def impl(a, b):
        calls.append(b)
        return torch.from_numpy(a.detach().numpy() * b.detach().numpy())

    def when(a, b):
        return all(isinstance(x, torch.Tensor) and x.ndim for x in (a, b))

    return bitlathe.override("aten::mul.Tensor", "CPU", impl, when=when)


def test_autograd_differentiates_through_an_opaque_kernel():
    a, b = (torch.randn(3, dtype=torch.double, requires_grad=True) for _ in range(2))
    calls = []
    with numpy_mul(calls):
        assert torch.autograd.gradcheck(lambda a, b: a * b * 2, (a, b), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(torch.mul, (a, b))
    assert calls


@pytest.mark.parametrize("accept", [True, False])
def test_an_operator_that_torch_decomposes_keeps_its_gradient(accept):
    x, w = torch.ones(2, 3), torch.ones(4, 3, requires_grad=True)
    sevens = torch.full((2, 4), 7.0)
    with bitlathe.override("aten::linear", "CPU", lambda *a: sevens, when=lambda *a: accept):
        functional.linear(x, w).sum().backward()
        assert w.grad.eq(2).all()
        with torch.no_grad(), forward_ad.dual_level():
            dual = functional.linear(forward_ad.make_dual(x, x), w)
            assert forward_ad.unpack_dual(dual).tangent.eq(3).all()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert functional.linear(x, w).eq(7 if accept else 3).all()
        assert functional.linear(x, w.detach()).eq(7 if accept else 3).all()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_gives_one_graph_and_the_same_gradients(backend):
    def model(x, w):
        return (functional.linear(x * x, w) * 2).sum()

    def numpy_linear(x, w):
        return torch.from_numpy(x.detach().numpy() @ w.detach().numpy().T)

    x, w = torch.randn(2, 3, requires_grad=True), torch.randn(4, 3)
    expected = model(x, w)
    gradient = torch.autograd.grad(expected, x)
    torch.compiler.reset()
    with numpy_mul([]), bitlathe.override("aten::linear", "CPU", numpy_linear):
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        result = compiled(x, w)
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(torch.autograd.grad(result, x), gradient)
        with torch.no_grad():
            torch.testing.assert_close(compiled(x, w), expected)


def test_torch_compile_does_not_trace_an_override_that_runs_outside_its_graphs():
    traced = []

    def impl(a, b):
        traced.append(torch.compiler.is_compiling())
        return a + b

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return x * x

    torch.compiler.reset()
    with bitlathe.override("aten::mul.Tensor", "CPU", impl):
        assert torch.compile(lambda x: eager(x + 2), backend="eager")(torch.ones(1)).item() == 6
    assert traced == [False]


def test_modes_and_subclasses_see_nothing_of_the_router():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Subclass(torch.Tensor):
        pass

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, x = [], torch.ones(2)
    with declining():
        assert type(x.as_subclass(Subclass) * 2) is Subclass
        with torch.device("meta"):
            assert (x * 2).tolist() == [2, 2]
        with Record():
            x * 2
    assert seen == [torch.ops.aten.mul.Tensor]
