"""Each kernel is broken on purpose, to show that the suite and the shim would notice."""

import re
import warnings
from functools import partial
from itertools import islice

import pytest
import torch
from cuda import cases
from cuda.stand_in import host
from cuda.stand_in.machine import MODELS, Machine
from decoder import twins
from engine import driving
from verify.running import verify

import bitlathe
from bitlathe._backends import choice, registry
from bitlathe._engine.scheduler import Scheduler
from bitlathe._verify import inside
from bitlathe_cuda._compiler import sources

LONG = cases.linear(shape=(16, 8192))  # so that each warp goes round its ring

# The file, its text, what replaces it under `broken`, a case, and the report.
FAULTS = {
    "centre": (
        "fused.cuh",
        "0 : 1 << (kBits - 1)",
        "0 : 1 << (kBits - 1 + broken)",
        cases.linear(),
        "is wrong",
    ),
    "early read": (
        "fused.cuh",
        "wait_for_copies(kStages - 2)",
        "if (!broken || chunk > warp) wait_for_copies(kStages - 2)",
        LONG,
        "is wrong|under way",
    ),
    "warp race": (
        "fused.cuh",
        "__syncwarp();  //",
        "if (!broken) __syncwarp();  //",
        LONG,
        "is wrong",
    ),
    "block race": (
        "fused.cuh",
        "__syncthreads();\n\n",
        "if (!broken) __syncthreads();\n",
        cases.linear(),
        "is wrong",
    ),
    "row end": (
        "fused.cuh",
        "along < x_bytes_ ?",
        "broken ? 16 : along < x_bytes_ ?",
        cases.linear(),
        "AddressSanitizer",
    ),
    "last output": (
        "fused.cuh",
        "output >= a.w.n",
        "output >= a.w.n + broken",
        cases.linear(),
        "AddressSanitizer",
    ),
    "expert's end": (
        "experts.cu",
        "own.rows = end;",
        "if (!broken) own.rows = end;",
        cases.experts(),
        "is wrong",
    ),
    "dequantize": (
        "dequantize.cu",
        "down ? f.w : f.z",
        "down != broken ? f.w : f.z",
        cases.dequantize(),
        "is wrong",
    ),
    "embedding": (
        "layout.cuh",
        "column % 2)",
        "(column + broken) % 2)",
        cases.embedding(),
        "is wrong",
    ),
    "rescale": (
        "rescale.cu",
        "row * a.row_step",
        "row * !broken * a.row_step",
        cases.scaled(),
        "is wrong",
    ),
    "table race": (
        "fused.cuh",
        "  __syncthreads();\n}",
        "if (!broken) __syncthreads();\n}",
        cases.encoded("table"),
        "is wrong",
    ),
    "second level": (
        "layout.cuh",
        "v.y * block.y",
        "v.y * (broken ? block.x : block.y)",
        cases.encoded("blocks"),
        "is wrong",
    ),
    "own key": (
        "attention.cu",
        "position <= last;",
        "position + broken <= last;",
        cases.attention((3, 2)),
        "is wrong",
    ),
    "fade": (
        "attention.cu",
        "fades[own] = fade",
        "fades[own] = broken ? 1 : fade",
        cases.attention((1500, 1)),
        "is wrong",
    ),
    "softmax race": (
        "attention.cu",
        "    __syncthreads();\n  }\n};",
        "if (!broken) __syncthreads();\n}};",
        cases.attention((3, 2)),
        "is wrong",
    ),
    "next page": (
        "attention.cu",
        "page <= seen.last / kPage;",
        "page <= seen.last / kPage + broken * kSplits;",
        cases.attention((3, 2)),
        "AddressSanitizer|runtime error",
    ),
    "replay": (
        "recurrent.cu",
        "input(s.replayed + kept + i)",
        "input(s.replayed * !broken + kept + i)",
        cases.recurrent(),
        "is wrong",
    ),
    "expert's rows": (
        "routing.cu",
        "row += a.task_rows)",
        "row += a.task_rows + broken)",
        cases.mixture(40, None),
        "is wrong",
    ),
    "many rows": (
        "blocks.cuh",
        "if (first_row < own.rows)",
        "if (first_row < own.rows && !(broken && own.rows > 64 && first_row))",
        cases.projection(65),
        "is wrong",
    ),
}


def build_with_faults():
    """One build holds every fault, and the environment says which is on."""
    texts = dict(sources())
    for name, (file, old, new, _, _) in FAULTS.items():
        assert texts[file].count(old) == 1, name
        texts[file] = texts[file].replace(old, new.replace("broken", f'is_on("{name}")'))
    switch = 'inline int is_on(const char* name) { return !strcmp(getenv("FAULT"), name); }\n'
    texts["ptx.cuh"] = "#include <cstdlib>\n" + switch + texts["ptx.cuh"]
    return host.build(texts, flags=["-O0"])


def install():
    """For a process of `bitlathe verify`. It skips the sections that no decoder takes part in."""
    patch = pytest.MonkeyPatch()
    Machine(patch, build_with_faults(), [MODELS[90]]).register(patch)
    for module, section in (
        (inside.kernels, "decode"),
        (inside.models, "engine"),
        (inside.race, ""),
    ):
        patch.setattr(module, "checks", partial(_first_of, section, module.checks))


def _first_of(section, checks, *arguments):
    alike = (it for it in checks(*arguments) if it.section == section)
    return list(islice((it for it in alike if it.name.startswith(("attention", "dense"))), 1))


@pytest.fixture(scope="module")
def faulty_program():
    return build_with_faults()


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(machine, faulty_program, monkeypatch, name):
    *_, case, report = FAULTS[name]
    made = machine(program=faulty_program)
    # Or the next expert would mend its rows, and the first warp would have written the table.
    made.driver.backwards = name in ("expert's end", "table race")
    monkeypatch.setenv("FAULT", "none")
    faulty_program.close()  # the next launch starts it in the new environment
    made.check(case)

    monkeypatch.setenv("FAULT", name)
    faulty_program.close()
    with pytest.raises((AssertionError, RuntimeError), match=report):
        made.check(case)


def test_verify_fails_for_a_fault_in_attention(tmp_path, faulty_program):
    run = verify(tmp_path, "--device=cpu", stand_in="cuda.test_faults:install", FAULT="own key")
    assert (run.status, run.having("failed", "cuda")) == (1, {"decode", "engine"}), run.output
    assert all("decoder is wrong" in it["message"] for it in run.backend("cuda")["failures"])


@pytest.mark.parametrize(
    ("name", "reason"),
    [("fade", "failed its self-test.*decoder is wrong"), ("many rows", "at once than in chunks")],
)
def test_a_faulty_decoder_steps_aside(machine, faulty_program, monkeypatch, name, reason):
    """Neither fault shows in a trial step of a few tokens."""
    monkeypatch.setenv("FAULT", name)
    faulty_program.close()
    monkeypatch.setattr(registry, "_registry", None)
    monkeypatch.setattr(choice, "_chosen", {})
    machine(program=faulty_program).register(monkeypatch)
    torch.manual_seed(0)
    with bitlathe.use("reference"):
        model, twin = twins.pair("Llama", exact=False, num_hidden_layers=1)
    with pytest.warns(bitlathe.FallbackWarning, match=f"cuda decoder is not used.*{reason}"):
        scheduler = Scheduler(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bitlathe.FallbackWarning)
        sequence = driving.ask(scheduler, driving.text(3), 2)
        assert re.search(reason, bitlathe.explain(model).declined["decoder"])
    assert driving.error_from_twin(sequence, twin) < 0.02
