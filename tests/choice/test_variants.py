"""The test that each variant of a kernel gets when it is first chosen."""

import pytest
import torch
from choice.helpers import problem, run_linear, status

import bitlathe
from bitlathe._backends.choice import choose, choose_for_experts
from bitlathe._doctor import examine, render
from bitlathe_core.contract import LinearCall
from bitlathe_core.decoder import OPERATIONS, DecodeCall
from bitlathe_core.format import WeightInfo
from bitlathe_core.testing._suite import GRIDS

CPU = torch.device("cpu")


def install_wrong(site, condition):
    site.install("bad", f"def spoil(self, call, out): return out * 1.05 if {condition} else out")
    site.install("good", "priority = 1")


def chosen(dtype=torch.float32, rows=1, n=64, k=256, group=64):
    info = WeightInfo(n, k, 4, group, torch.float16)
    return choose(LinearCall, CPU, dtype, rows, info, False).name


@pytest.mark.parametrize(
    ("condition", "call"),
    [
        ("call.dtype == torch.bfloat16", {"dtype": torch.bfloat16}),
        ("call.dtype == torch.float16 and call.rows > 1", {"dtype": torch.float16, "rows": 5}),
        ("call.weight.k % 64", {"k": 4099}),
        ("call.weight.group_size == 48", {"group": 48}),
        ("call.weight.n > 4096", {"n": 128_256, "k": 4096}),
        ("call.rows > 128", {"rows": 2000}),
    ],
)
def test_a_wrong_variant_is_declined_and_the_others_run(site, condition, call):
    install_wrong(site, condition)
    assert chosen(**call) == "good_linear"
    assert chosen() == "bad_linear"
    assert status("bad").state == "ready"


def test_the_reason_is_in_the_explanation_and_the_doctors_report(site):
    install_wrong(site, "call.dtype == torch.bfloat16")
    reason = "this variant failed its self-test: WrongResult: kernel bad_linear returned"
    assert reason in render(examine())
    assert run_linear(dtype=torch.bfloat16).declined["bad"].startswith(reason)
    x, w, _ = problem(dtype=torch.bfloat16)
    with bitlathe.use("bad"), pytest.raises(bitlathe.NoBackendError, match=reason):
        bitlathe.linear(x, w)


def test_a_variant_is_tested_once_and_on_a_small_weight(site):
    site.install("good")
    chosen()
    ran = site.backend("good").ran
    ran.clear()
    for rows in (2, 3, 100):
        chosen(torch.bfloat16, rows, n=14336, k=4096)
    assert [call.weight[:2] for call in ran] == [(8192, 256)]


def test_a_backend_that_refuses_everything_is_broken(site):
    site.install("idle", "def refuse(self, call): return 'not today'")
    assert status("idle").state == "broken"
    assert "it refused every call, the first with: not today" in status("idle").reason


def test_running_out_of_memory_is_not_held_against_a_kernel(site):
    body = "def spoil(self, call, out):\n if self.is_full: raise MemoryError\n return out"
    site.install("good", f"is_full = False\n{body}")
    chosen()
    site.backend("good").is_full = True
    with pytest.raises(MemoryError):
        chosen(torch.float16)
    site.backend("good").is_full = False
    assert chosen(torch.float16) == "good_linear"


def test_a_variant_first_met_in_a_capture_is_tested_afterwards(site, monkeypatch):
    install_wrong(site, "call.dtype == torch.float16")
    chosen()
    with monkeypatch.context() as capture:
        capture.setattr(torch.cpu, "is_initialized", lambda: True, raising=False)
        capture.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
        assert chosen(torch.float16) == "bad_linear"
    assert chosen(torch.float16) == "good_linear"


def test_experts_that_are_routed_wrongly_are_declined(site):
    site.install(
        "bad",
        """
        def select(self, call):
            kernel = super().select(call)
            first_for_all = lambda x, ends, experts: kernel.run(x, experts[0], None)
            return Kernel(kernel.name, kernel.run, run_experts=first_for_all)
        """,
    )
    fields = CPU, torch.float32, 8, WeightInfo(64, 256, 4, 64, torch.float16), False
    with pytest.warns(bitlathe.FallbackWarning, match="(?s)experts one by one.*bad_linear"):
        kernel = choose_for_experts(*fields)
    assert (kernel.name, kernel.run_experts) == ("bad_linear", None)


def test_use_keeps_the_backward_pass_on_its_thread(site):
    """On a GPU, autograd would otherwise hand it to a thread that is outside the block."""
    with bitlathe.use("reference"):
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()


WRONG_DECODER = """
    operations = ("decode",)
    decode_operations = {operations}

    def select(self, call):
        kernel = CpuBackend().select(call)
        factor = 1.2 if {kind!r} in call.program.kinds and call.dtype == {dtype} else 1

        def run(x, step):
            result = kernel.run(x, step)
            return result._replace(output=result.output * factor)

        return Kernel("decoder", run, kernel.layout)
"""


def install_wrong_decoder(site, kind, dtype, operations=OPERATIONS):
    body = WRONG_DECODER.format(kind=kind, dtype=dtype, operations=operations)
    site.install("bad", body, preamble="from bitlathe_cpu._backend import CpuBackend")


def decoder_for(kind, dtype):
    """The kernel for the first program of the conformance suite that has such an operation."""
    programs = (case.call(CPU).program for case in GRIDS["decode"](False))
    program = next(it for it in programs if kind in it.kinds)
    return choose(DecodeCall, CPU, dtype, False, program).name


@pytest.mark.parametrize(
    "kind", ["RmsNorm", "Gather", "Head", "Project", "Experts", "Attention", "DeltaRule"]
)
def test_a_wrong_decoder_is_declined_only_for_the_programs_that_it_gets_wrong(site, kind):
    install_wrong_decoder(site, kind, torch.bfloat16)
    with bitlathe.use("bad"):
        with pytest.raises(bitlathe.NoBackendError, match=r"its self-test.*decoder is wrong"):
            decoder_for(kind, torch.bfloat16)
        assert decoder_for(kind, torch.float32) == "decoder"
        assert decoder_for("Gate" if kind == "Project" else "Project", torch.bfloat16) == "decoder"


@pytest.mark.parametrize(
    ("operations", "reason"),
    [((), "written for an older bitlathe"), (("Convolve",), "its decoder has no DeltaRule")],
)
def test_a_decoder_is_never_given_an_operation_that_it_does_not_list(site, operations, reason):
    install_wrong_decoder(site, "none", torch.float32, operations)
    with bitlathe.use("bad"), pytest.raises(bitlathe.NoBackendError, match=reason):
        decoder_for("DeltaRule", torch.float32)


def test_the_doctor_tests_decoders(site):
    install_wrong_decoder(site, "Attention", torch.float32)
    (bad,) = (backend for backend in examine()["backends"] if backend["name"] == "bad")
    (reason,) = bad["failed_variants"]
    assert "decoder is wrong" in reason
