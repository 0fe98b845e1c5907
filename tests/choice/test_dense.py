"""`matmul`, `scaled_matmul` and `mul` in front of their kernels: shapes, autograd and tracing.

Each test runs on torch's own kernels, and on a backend that torch cannot see through.
"""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import bitlathe

ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu}
E4M3, E8M0, E2M1 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


@pytest.fixture(params=["reference", "opaque"], autouse=True)
def backend(request, site):
    torch.manual_seed(0)
    if request.param == "opaque":
        site.install("opaque", "operations = ('matmul', 'scaled_matmul', 'mul')")
    return request.param


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def scaled(a, b, scale_a, scale_b, bias=None, **options):
    options = {"out_dtype": torch.float32, **options}
    return bitlathe.scaled_matmul(a, b, scale_a, scale_b, bias, **options)


def test_explain_names_the_backend_and_no_call_warns(backend, site):
    a, one = torch.ones(2, 2), torch.tensor(1.0)
    for operator, arguments, options in [
        (bitlathe.matmul, (a, a), {"activation": "relu"}),
        (bitlathe.mul, (a, 2), {}),
        (bitlathe.scaled_matmul, (a.char(), a.char(), one, one), {"out_dtype": a.dtype}),
    ]:
        assert bitlathe.explain(operator, *arguments, **options).backend == backend
        assert_close(operator(*arguments, **options), a + a)
        if backend == "opaque":
            assert site.backend(backend).ran[-1].operation == operator.__name__


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((2, 3, 4, 5), (5, 3)),
        ((2, 4, 5), (2, 5, 3)),
        ((2, 1, 4, 5), (6, 5, 3)),
        ((5,), (2, 5, 3)),
        ((4, 5), (2, 5, 3)),
        ((0, 4, 5), (1, 5, 3)),
        ((4, 0), (0, 3)),
    ],
)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_matmul_and_its_gradients_match_torch(shapes, activation):
    a, b = leaf(*shapes[0]), leaf(*shapes[1])
    bias = leaf(b.shape[-1] if b.ndim > 1 else 1)
    got = bitlathe.matmul(a, b, bias, activation=activation)
    expected = ACTIVATIONS[activation](a @ b + (bias if b.ndim > 1 else bias[0]))
    assert_close(got, expected)
    grad = torch.randn_like(got)
    assert_close(*(torch.autograd.grad(out, (a, b, bias), grad) for out in (got, expected)))


def test_a_call_like_an_earlier_one_is_still_checked_laid_out_and_chosen(backend, site):
    x, q, one = torch.randn(4, 4), int8(4, 4), torch.ones(4)
    views = [
        lambda t: t,
        lambda t: t.T,
        lambda t: t.repeat(1, 2)[:, ::2],
        lambda t: t[:1].expand(4, 4),
        torch._neg_view,
        lambda t: torch._efficientzerotensor(4, 4, dtype=t.dtype),
    ]
    for view in views * 2:
        assert_close(bitlathe.matmul(view(x), x), view(x).clone() @ x)
        assert_close(bitlathe.matmul(x[None], view(x)), x[None] @ view(x).clone())
        assert_close(bitlathe.mul(view(x), x).clone(), view(x).clone() * x)
        assert_close(scaled(view(q), q, one, one), view(q).clone().float() @ q.float())
    assert bitlathe.matmul(x, x.clone().requires_grad_()).requires_grad
    with pytest.raises(ValueError, match="activation"):
        bitlathe.matmul(x, x, activation=[])
    with pytest.raises(TypeError, match="alpha"):
        scaled(q, q, one, one, alpha="1")
    if backend == "opaque":
        site.backend(backend).ran.clear()
        with bitlathe.use("reference"):
            bitlathe.matmul(x, x), scaled(q, q, one, one)
        assert not site.backend(backend).ran


def test_freed_memory_reaches_no_kernel(backend):
    x, q, freed = torch.ones(1, 1), int8(1, 1), torch.ones(1, 1)
    calls = [lambda last: scaled(q, q, x, last)]
    if backend == "opaque":
        calls += [lambda last: bitlathe.matmul(x, last), lambda last: bitlathe.mul(x, last)]
    freed.untyped_storage().resize_(0)
    for call in calls:
        call(x)
        with pytest.raises(ValueError, match="no memory behind it"):
            call(freed)


def test_second_and_forward_derivatives():
    for function, inputs in [
        (lambda *x: bitlathe.matmul(*x, activation="gelu"), (leaf(2, 3), leaf(3, 2), leaf(2))),
        (bitlathe.mul, (leaf(2, 1), leaf(3, dtype=torch.complex128))),
        (lambda x: bitlathe.mul(2 + 1j, x), (leaf(3),)),
    ]:
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, inputs)


def test_vmap():
    a, b = torch.randn(4, 2, 3), torch.randn(3, 3)
    assert_close(torch.vmap(bitlathe.matmul, (0, None))(a, b), a @ b)
    assert_close(torch.vmap(bitlathe.mul, (0, None))(a, b[0]), a * b[0])
    a, b, one = int8(4, 2, 3), int8(3, 3), torch.ones(())
    assert_close(torch.vmap(lambda x: scaled(x, b, one, one))(a), a.float() @ b.float())


def test_autocast_changes_nothing():
    a, b, x, one = torch.randn(4, 50), torch.randn(50, 3), int8(50, 50), torch.ones(())
    with torch.autocast("cpu"):
        got = bitlathe.matmul(a, b), scaled(x, x, one, one)
    assert_close(got, (a @ b, x.float() @ x.float()))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.arange(3), 2.5),
        (torch.arange(3, dtype=torch.uint8), 300),
        (torch.tensor([True, False]), True),
        (0.1, torch.arange(99, dtype=torch.half)),
        (torch.arange(99, dtype=torch.half), 0.1),
        (torch.ones(3, dtype=torch.half), torch.tensor(0.1, dtype=torch.float64)),
        (torch.tensor(3), torch.tensor(0.5)),
        (torch.tensor([1 + 2j]).conj(), 1j),
        (torch.tensor([1 + 2j]).conj().imag, 2),
        (torch.eye(2).to_sparse(), 2),
        (2, 3.0),
    ],
)
def test_mul_gives_exactly_torchs_dtype_and_values(a, b):
    assert_close(bitlathe.mul(a, b), torch.mul(a, b), rtol=0, atol=0)


@pytest.mark.parametrize("b", [torch.ones(4), torch.ones(3, device="meta"), "2", None])
def test_mul_raises_torchs_errors(b):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torch.mul(torch.ones(3), b)
    with pytest.raises(expected.type) as got:
        bitlathe.mul(torch.ones(3), b)
    assert str(got.value) == str(expected.value)


@pytest.mark.parametrize("shapes", [((), ()), ((1,), (1, 1)), ((4,), (4,)), ((4, 1), (1, 4))])
def test_scales_for_a_tensor_or_its_rows(shapes):
    a, b, bias = int8(4, 8), int8(8, 4), torch.randn(4)
    scale_a, scale_b = map(torch.rand, shapes)
    expected = 0.5 * (a * scale_a.view(-1, 1).double()) @ (b * scale_b.view(1, -1).double()) + bias
    assert_close(scaled(a, b, scale_a, scale_b, bias, alpha=0.5), expected.float())


def test_nvfp4_has_its_first_value_in_the_low_half():
    a = torch.tensor([[0x72]], dtype=torch.uint8).view(E2M1)  # 1, 6
    b = torch.tensor([[0x91]], dtype=torch.uint8).view(E2M1)  # 0.5, -0.5
    scale = torch.tensor([[2.0]]).to(E4M3)
    assert scaled(a, b, scale, scale).item() == -10


@pytest.mark.parametrize(("m", "k", "n"), [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_scaled_matmul_of_nothing(m, k, n):
    bias, one = torch.randn(n), torch.ones(())
    assert_close(scaled(int8(m, k), int8(k, n), one, one, bias), bias.expand(m, n))


def test_only_the_bias_of_scaled_matmul_has_a_gradient():
    a, one, bias = int8(3, 3), torch.ones(()), leaf(3, dtype=torch.half)
    scaled(a, a, one, one, bias).sum().backward()
    assert_close(bias.grad, torch.full_like(bias, 3))
    with pytest.raises(RuntimeError, match="only the bias has a gradient"):
        scaled(a, a, one.clone().requires_grad_(), one).sum().backward()


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.randn(8, 32))
        self.bias = torch.nn.Parameter(torch.randn(8))
        self.register_buffer("fp4", int8(8, 16).view(E2M1))
        self.register_buffer("scales", torch.ones(2, 8).to(E4M3))

    def forward(self, x):
        y = bitlathe.matmul(x[None], self.w.T, self.bias, activation="gelu")[0]
        fp8, one = x.detach().to(E4M3), torch.ones(())
        y = y + scaled(fp8, self.w.detach().to(E4M3).T, one, one, self.bias, alpha=2)
        z = scaled(self.fp4, self.fp4.T, self.scales.T, self.scales)
        return bitlathe.mul(0.5, bitlathe.mul(y.T, z[0, :, None])).sum(0)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_that_chooses_when_it_runs(backend, site, compiler):
    torch.compiler.reset()
    model = Everything()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    for rows in (3, 5):
        x = leaf(rows, 32, dtype=torch.float32)
        got = compiled(x)
        if backend == "opaque":
            assert site.backend(backend).ran[-1].operation == "mul"
        expected = model(x)
        assert_close(got, expected)
        inputs = x, *model.parameters()
        gradients = [torch.autograd.grad(out.sum(), inputs) for out in (got, expected)]
        assert_close(*gradients, rtol=1e-4, atol=1e-3)


def test_export_with_a_dynamic_batch():
    model, x = Everything(), torch.randn(7, 32)
    batch = torch.export.Dim("batch")
    program = torch.export.export(model, (x[:3],), dynamic_shapes=({0: batch},))
    assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_memory_reach_no_kernel(mode):
    bitlathe.backends()
    with mode():
        assert Everything()(torch.ones(3, 32)).shape == (3,)


A, Q, ONE = torch.ones(2, 64), torch.ones(2, 64, dtype=torch.int8), torch.ones(())
MX = torch.ones(2, 2).to(E8M0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bitlathe.matmul(A, [1]), TypeError, "b must be a torch.Tensor, got list"),
        (lambda: bitlathe.matmul(A, A), ValueError, r"got \[2, 64\] and \[2, 64\].*weight.T"),
        (lambda: bitlathe.matmul(ONE, A), ValueError, r"got \[\] and"),
        (lambda: bitlathe.matmul(Q, Q.T), TypeError, "got torch.int8.*scaled_matmul"),
        (lambda: bitlathe.matmul(A, A.T.half()), TypeError, "b is torch.float16"),
        (lambda: bitlathe.matmul(A, A.T, A[:, 0].half()), TypeError, "bias is torch.float16"),
        (lambda: bitlathe.matmul(A, A.T, A[0]), ValueError, r"shape \[2\].*got \[64\]"),
        (lambda: bitlathe.matmul(A, A.T.to("meta")), ValueError, "b is on meta"),
        (lambda: bitlathe.matmul(A.to_sparse(), A.T), TypeError, "a must be a dense tensor"),
        (lambda: bitlathe.matmul(A, A.T, activation="silu"), ValueError, "'gelu'; got 'silu'"),
        (lambda: bitlathe.matmul(A[:, None], A.T.expand(3, 64, 2)), ValueError, "leading"),
        (lambda: scaled(A, A.T, ONE, ONE), TypeError, "no scheme has torch.float32"),
        (lambda: scaled(Q, Q.T, ONE, ONE.half()), TypeError, "no scheme"),
        (lambda: scaled(Q, Q.T, 1.0, ONE), TypeError, "scale_a must be a torch.Tensor"),
        (lambda: scaled(Q, Q, ONE, ONE), ValueError, r"\[M, K\] and \[K, N\]"),
        (lambda: scaled(Q, Q.T, ONE, A[:, :1]), ValueError, r"scale_b.*\[1, 2\]; got \[2, 1\]"),
        (lambda: scaled(Q, Q.T, ONE, ONE, Q[:, 0]), TypeError, "bias must be float32"),
        (lambda: scaled(Q, Q.T, ONE, ONE, alpha=ONE), TypeError, r"float\(alpha\)"),
        (lambda: scaled(Q, Q.T, ONE, ONE, out_dtype=torch.int32), TypeError, "out_dtype"),
        (lambda: scaled(A.to(E4M3), A.T.to(E4M3), MX, MX[:1]), ValueError, "every 32 values"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=f"matmul: .*{message}"):
        call()
