"""The real NVRTC builds the kernels for every target, without warnings or spills."""

import itertools
import random
import re

import pytest
import torch
from cuda.stand_in.driver import FakeCompiler
from cuda.stand_in.machine import MODELS

from bitlathe_core.contract import LinearCall
from bitlathe_core.format import FLOAT_DTYPES, PLAIN, Encoding, WeightInfo
from bitlathe_cuda import _compiler, _launches, _libraries
from bitlathe_cuda._compiler import Compiler, Variant, target
from bitlathe_cuda._signatures import ARGUMENTS, FILES, TYPES

INPUTS = [*((dtype, False) for dtype in FLOAT_DTYPES), (torch.float32, True)]
WIDTHS, GROUPS, ROWS = range(1, 9), (16, 32, 48, 64, 128), (1, 16, 32)


def encodings(bits):
    zero, table = 2 ** (bits - 1), tuple(0.9**code for code in range(2**bits))
    levels = [Encoding(zero=zero), Encoding(block_groups=8), Encoding(zero=zero, block_groups=16)]
    return [PLAIN, PLAIN, *levels, Encoding(table, 0), Encoding(table, None, 8)]


def linear(
    capability,
    bits,
    inputs,
    rows,
    group,
    scales=torch.float16,
    n=8192,
    encoding=PLAIN,
    fit=_launches.fused,
):
    info = WeightInfo(n, 8192, bits, group, scales).encoded(encoding)
    call = LinearCall(None, inputs[0], rows, info, inputs[1])
    return fit(call, 132, MODELS[capability].shared_bytes).variant


def of_the_decoder(pick, full):
    """One kernel of each file that takes no quantized weight. A build holds them all."""
    caches = torch.float16, torch.int8, torch.float32
    yield from map(Variant, ("copy_rows", "convolve", "route"))
    for cache, weights in (
        zip(caches, FLOAT_DTYPES, strict=True) if full else [map(pick, (caches, FLOAT_DTYPES))]
    ):
        yield Variant("attend", type=TYPES[cache])
        yield Variant("project_floats", scale_type=TYPES[weights])


def builds(full):
    """In the quick set each target meets each kernel and width. The rest is drawn at random."""
    pick = random.Random(0).choice
    for capability in MODELS:
        variants = [Variant("embedding"), Variant("rescale")]
        for bits in WIDTHS:
            kinds = list(itertools.product(INPUTS, ROWS))
            for kind in kinds if full else [pick(kinds)]:
                n = pick([8192, 8192, 8192, 4096, 64])
                weight = pick(GROUPS), pick(FLOAT_DTYPES), n, pick(encodings(bits))
                variant = linear(capability, bits, *kind, *weight)
                inputs = torch.float32, kind[0][1]
                steady = linear(capability, bits, inputs, kind[1], *weight, _launches.steady)
                kernels = [variant, variant._replace(kernel="experts")]
                kernels += [steady._replace(kernel=kernel) for kernel in ("project", "routed")]
                variants += kernels if full else [kernels[(bits + capability) % 4]]
        variants += of_the_decoder(pick, full)
        for bits in WIDTHS if full else [pick(WIDTHS)]:
            info = WeightInfo(64, 8192, bits, pick(GROUPS), pick(FLOAT_DTYPES))
            info = info.encoded(pick(encodings(bits)))
            variants.append(_launches.dequantize(info, pick(FLOAT_DTYPES)))
        yield from ((variant, f"sm_{capability}") for variant in dict.fromkeys(variants))


def pytest_generate_tests(metafunc):
    if "build" in metafunc.fixturenames:
        found = list(builds(metafunc.config.getoption("--full")))
        metafunc.parametrize("build", found, ids=lambda it: "-".join(map(str, (it[1], *it[0]))))


@pytest.fixture(scope="module")
def nvrtc():
    return Compiler(_libraries.nvrtc())


def check_build(nvrtc, variant, target):
    output = nvrtc.compile(variant, target, ["--ptxas-options=-v"])
    assert output.image.startswith(b"\x7fELF")
    assert f"entry function '{variant.kernel}' for '{target}'" in output.log
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in output.log
    assert not re.search(r"[1-9]\d* bytes (stack|smem)|warning", output.log), output.log


def test_builds_cleanly(nvrtc, build):
    check_build(nvrtc, *build)


@pytest.mark.parametrize(
    ("bits", "dtype", "group"), [(3, torch.float16, 16), (4, torch.float32, 48)]
)
def test_four_spans_to_a_chunk_do_not_spill(nvrtc, bits, dtype, group):
    """The compiler for sm_120 overlaps spans the most, and float32 scales take the most room."""
    check_build(nvrtc, linear(120, bits, (dtype, False), 32, group, torch.float32), "sm_120")


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_cuda_12_builds_too(monkeypatch, capability):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    library = _libraries.nvrtc()
    assert library.version.startswith("12.")
    variant = linear(capability, 4, (torch.bfloat16, False), 16, 64)
    for each in (
        (variant, *of_the_decoder(random.Random(0).choice, False))
        if capability == 90
        else [variant]
    ):
        check_build(Compiler(library), each, f"sm_{capability}")


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        (75, None),
        (80, "sm_80"),
        (87, "sm_86"),
        (103, "sm_100"),
        (110, "compute_100"),
        (130, "compute_120"),
    ],
)
def test_the_target_of_a_gpu(capability, expected):
    assert target(capability, FakeCompiler.architectures) == expected


def test_a_later_gpu_gets_ptx(nvrtc):
    variant = linear(90, 4, (torch.float16, False), 1, 64)
    ptx = nvrtc.compile(variant, target(990, nvrtc.architectures)).image
    assert ptx.endswith(b"\0")
    assert b".entry linear(" in ptx


@pytest.mark.parametrize("file", dict.fromkeys(FILES.values()))
def test_the_device_compiler_agrees_on_the_size_of_the_arguments(nvrtc, file):
    kernels = [kernel for kernel in FILES if FILES[kernel] == file]
    variant = linear(90, 1, (torch.float16, False), 1, 64, n=16)._replace(kernel=kernels[0])
    ptx = nvrtc.compile(variant, "compute_80").image.decode()
    found = re.findall(r"\.entry (\w+)\(\s*\.param \.align 8 \.b8 \1_param_0\[(\d+)]", ptx)
    assert dict(found) == {kernel: str(ARGUMENTS[kernel].size) for kernel in kernels}


def test_the_cache_holds_a_build_until_its_source_or_target_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("BITLATHE_CACHE", str(tmp_path))
    variant, first, second = Variant("rescale"), *(Compiler(_libraries.nvrtc()) for _ in "12")
    image = first.image(variant, "sm_90")
    monkeypatch.setattr(second, "compile", None)
    assert second.image(variant, "sm_90") == image
    assert first.image(variant, "sm_80") != image

    monkeypatch.setitem(_compiler.sources(), "ptx.cuh", "#error the source has changed")
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC_ERROR_COMPILATION.*the source has changed"):
        first.image(variant, "sm_90")
