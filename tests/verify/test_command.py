"""`bitlathe verify` on the CPU, and on backends with planted faults."""

import getpass
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from choice.installing import Site
from verify.running import verify

import bitlathe


def test_the_cpu_passes(tmp_path):
    run = verify(tmp_path, "--device=cpu", BITLATHE_DECODER="0")
    sections = "embedding", "quantize", "decode", "generation", "LoRA step", "engine"
    run.assert_passed("cpu", *sections)
    assert run.having("not run", "cpu") == {"side stream", "graph capture"}
    assert run.output.splitlines()[-1].startswith("PASSED")
    versions = run.report["versions"]
    assert (versions["bitlathe"], versions["torch"]) == (bitlathe.__version__, torch.__version__)
    generation, race = run.backend("cpu")["race"]
    assert min(generation["tokens_per_second"]["2"].values()) > 0
    assert re.search(r"generation, 2 at once .* tokens/s .*x bfloat16's .* native step", run.output)
    assert min(race["seconds"], race["float_seconds"]) > 0


def test_a_transformers_that_is_too_old_fails(tmp_path):
    (about := tmp_path / "transformers-4.0.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: transformers\nVersion: 4.0.0\n")
    verify(tmp_path, "--device=cpu").assert_lacks_transformers("cpu")


def test_an_absent_device_fails(tmp_path):
    run = verify(tmp_path, "--device=cuda:99")
    assert (run.status, run.report["passed"], run.report["backends"]) == (1, False, [])
    assert "cuda:99" in run.report["problems"][0]


FAULTS = """
    operations = ("linear", "embedding", "dequantize")

    def refuse(self, call):
        return "it takes up to 4 bits" if call.weight.bits > 4 else None

    def spoil(self, call, out):
        if call.operation == "linear" and call.dtype == torch.bfloat16:
            out.view(-1)[-1] = 1000
        if call.operation == "embedding" and call.weight.bits == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if call.operation == "dequantize" and call.weight.bits == 1:
            raise OSError(f"{getpass.getuser()} cannot open {Path.home()}/kernel.so")
        return out
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    imports = "import getpass, os, signal\nfrom pathlib import Path"
    Site(folder).install("faulty", FAULTS, preamble=imports)
    return verify(folder, "--device=cpu", BITLATHE_DISABLE="cpu")


def failures(run, section):
    return [it for it in run.backend("faulty")["failures"] if it["section"] == section]


def test_a_fault_in_a_16_bit_kernel_fails_its_cases_and_no_others(faulty):
    assert (faulty.status, faulty.report["passed"]) == (1, False)
    assert faulty.output.splitlines()[-1].startswith("FAILED")
    assert failures(faulty, "linear")
    for failure in failures(faulty, "linear"):
        assert "-dtype:bfloat16" in failure["case"]
        assert "is wrong in 1 of" in failure["message"]


def test_another_backend_does_not_hide_the_fault_in_a_model(faulty):
    assert faulty.having("passed", "faulty").isdisjoint({"generation", "LoRA step"})
    assert "failed its self-test" in failures(faulty, "generation")[0]["message"]


def test_it_goes_on_after_a_crash(faulty):
    assert "the process crashed" in failures(faulty, "embedding")[0]["message"]
    assert faulty.having("passed", "faulty") >= {"embedding", "race"}


def test_refusals_are_counted_apart(faulty):
    (linear,) = (it for it in faulty.backend("faulty")["sections"] if it["name"] == "linear")
    assert linear["reasons"] == {"it takes up to 4 bits": linear["refused"]}


def test_the_report_names_no_user_or_path(faulty):
    assert "cannot open <path>" in failures(faulty, "dequantize")[0]["message"]
    text = json.dumps(faulty.report)
    for secret in (f"{getpass.getuser()} cannot", str(Path.home()), sys.prefix):
        assert json.dumps(secret).strip('"') not in text
