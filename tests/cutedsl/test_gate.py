"""The gate, on a made-up language whose packages each test installs, and then on the real one."""

import importlib
import importlib.metadata

import pytest
import torch
from cutedsl.helpers import in_new_process
from packaging.version import Version

import bitlathe
import bitlathe_cutedsl
from bitlathe_core.dsl import Gate, gates
from bitlathe_core.errors import BackendAbsent

X = torch.tensor([1, 2])
MUL = "aten", "mul.Tensor", "CPU"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, version, entry_points=""):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the gate imported it')")
        info = tmp_path / f"{name}-0.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(entry_points)
        importlib.invalidate_caches()

    return install


@pytest.fixture
def bare():
    gate = Gate("toy", {"toylang": "toylang", "toyffi": "toyffi"}, ["1.10", "1.2"])
    yield gate
    gate.deregister_op_overrides()


@pytest.fixture
def gate(bare, install):
    install("toylang", "1.2")
    install("toyffi", "7")
    return bare


def is_open(gate):
    gate.register_op_override(*MUL, lambda a, b: a - b, unconditional_override=True)
    result = (X * X).tolist()
    gate.deregister_op_overrides()
    assert result in ([0, 0], [1, 4])
    return result == [0, 0]


def test_open(gate, caplog):
    assert gate.runtime_available()
    assert gate.runtime_version() == Version("1.2")
    assert is_open(gate)
    assert (X * X).tolist() == [1, 4]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("fact", "value"),
    [("torch.backends.cuda.is_built", lambda: False), ("torch.version.hip", "7.0")],
)
def test_says_no_in_silence_unless_torch_is_for_cuda(gate, monkeypatch, caplog, fact, value):
    monkeypatch.setattr(fact, value)
    assert not gate.runtime_available()
    assert gate.runtime_version() is None
    assert not is_open(gate)
    assert not caplog.messages
    with pytest.raises(BackendAbsent, match="not built for CUDA"):
        gate.check()


def test_a_missing_package_is_named_once_when_asked_for(bare, install, caplog):
    install("toylang", "1.2")
    assert not caplog.messages
    assert not bare.runtime_available()
    assert bare.runtime_version() is None
    assert not is_open(bare)
    assert caplog.messages == ["bitlathe cannot use toy: it needs toyffi. Fix: pip install toyffi"]


@pytest.mark.parametrize("version", ["1.3", "1.2.post1", "1.10rc1", "nightly"])
@pytest.mark.parametrize(
    "variable", ["BITLATHE_TOY_SKIP_VERSION_CHECK", "TORCH_NATIVE_SKIP_VERSION_CHECK"]
)
def test_an_unknown_version_needs_a_variable(gate, install, monkeypatch, caplog, version, variable):
    install("toylang", version)
    assert gate.runtime_available()
    assert not is_open(gate)
    assert not is_open(gate)
    (message,) = caplog.messages
    assert f"toylang {version} is not a known-good version (1.2, 1.10)" in message
    assert 'pip install "toylang==1.10"' in message
    monkeypatch.setenv(variable, "1")
    assert is_open(gate)


@pytest.mark.parametrize("variable", ["BITLATHE_TOY_DISABLE_JIT", "TORCH_DISABLE_NATIVE_JIT"])
@pytest.mark.parametrize(("value", "shut"), [("1", True), ("yes", True), ("0", False), ("", False)])
def test_compilation_can_be_turned_off(gate, monkeypatch, caplog, variable, value, shut):
    monkeypatch.setenv(variable, value)
    assert is_open(gate) != shut
    assert gate.runtime_available()
    assert not caplog.messages


@pytest.mark.parametrize("way", ["redispatch", "call_boxed", "call"])
def test_a_conditional_override_gets_the_keys_and_falls_through(gate, way):
    original = torch.library.get_kernel("aten::mul.Tensor", "CPU")
    fall_through = {
        "redispatch": torch.ops.aten.mul.Tensor.redispatch,
        "call_boxed": original.call_boxed,
        "call": lambda keys, a, b: a * b,
    }[way]

    def impl(keys, a, b):
        assert keys.highestPriorityTypeId() == torch._C.DispatchKey.CPU
        return a - b if len(a) == 3 else fall_through(keys, a, b)

    gate.register_op_override(*MUL, impl)
    assert (torch.ones(3) * torch.ones(3)).tolist() == [0, 0, 0]
    assert (X * X).tolist() == [1, 4]
    for a, number, dtype in [(X, 2.5, torch.float32), (X.to(torch.int8), 2, torch.int8)]:
        assert ((a * number).tolist(), (a * number).dtype) == ([number, 2 * number], dtype)


def test_keyword_arguments_arrive(gate):
    gate.register_op_override("aten", "add.Tensor", "CPU", lambda keys, a, b, alpha: a * alpha)
    assert torch.add(X, X, alpha=5).tolist() == [5, 10]


def test_a_second_override_has_to_be_allowed(gate):
    gate.register_op_override(*MUL, lambda keys, a, b: a + b)
    with pytest.raises(ValueError, match=r"already overridden by toy.*allow_multiple_override"):
        gate.register_op_override(*MUL, lambda keys, a, b: a - b)
    assert (X * X).tolist() == [2, 4]
    gate.register_op_override(*MUL, lambda keys, a, b: -(a * b), allow_multiple_override=True)
    assert (X * X).tolist() == [-2, -4]
    gate.deregister_op_overrides()
    assert is_open(gate)


def test_deregistering_leaves_the_overrides_of_others(gate):
    gate.register_op_override(*MUL, lambda keys, a, b: a + b)
    with bitlathe.override("aten::mul.Tensor", "CPU", lambda a, b: -(a * b)):
        gate.deregister_op_overrides()
        assert (X * X).tolist() == [-1, -4]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("aten", "mul.tensor", "CPU", print), ValueError, "did you mean .*aten::mul.Tensor"),
        (("aten", "mul.Tensor", "cuda", print), ValueError, "use one of CPU, CUDA"),
        (("aten", "mul.Tensor", None, print), TypeError, "must be a string"),
        (("aten", torch.mul, "CPU", print), TypeError, "expected two names"),
        ((*MUL, None), TypeError, "a function"),
    ],
)
def test_bad_arguments_change_nothing(gate, arguments, error, message):
    with pytest.raises(error, match=message):
        gate.register_op_override(*arguments)
    assert is_open(gate)


def test_another_language_is_listed_beside_ours(install, tmp_path, caplog):
    (tmp_path / "toy_gate.py").write_text(
        "from bitlathe_core.dsl import Gate\nGATE = Gate('toy', {'toylang': 'toylang'}, ['1.2'])"
    )
    install("toyvendor", "1", "[bitlathe.dsls]\ntoy = toy_gate:GATE\nbad = toy_gate:NOTHING\n")
    found = gates()
    assert "cannot load the gate of bad" in caplog.text
    assert {name: gate.runtime_available() for name, gate in found.items()} == {
        "cutedsl": True,
        "toy": False,
    }


def test_the_real_gate():
    installed = importlib.metadata.version("nvidia-cutlass-dsl")
    assert bitlathe_cutedsl.runtime_version() == Version(installed)
    assert is_open(bitlathe_cutedsl)


def test_asking_imports_no_dsl_and_loads_no_driver():
    code = """
        import sys, torch
        from pathlib import Path
        before = "libcuda.so" in Path("/proc/self/maps").read_text()
        of_torch = set(sys.modules) & {"cuda.bindings"}  # torch imports it if it can
        import bitlathe_cutedsl, bitlathe_cutedsl._backend

        bitlathe_cutedsl._backend.CutedslBackend()
        assert bitlathe_cutedsl.runtime_available() == (torch.version.cuda is not None)
        torch.backends.cuda.is_built = lambda: True
        assert bitlathe_cutedsl.runtime_version() is not None
        bitlathe_cutedsl.register_op_override("aten", "mul.Tensor", "CUDA", print)
        assert not {"cutlass", "tvm_ffi", "cuda.bindings"} & set(sys.modules) - of_torch
        assert not torch.cuda.is_initialized()
        assert ("libcuda.so" in Path("/proc/self/maps").read_text()) == before
    """
    done = in_new_process(code)
    assert done.stdout + done.stderr == ""
