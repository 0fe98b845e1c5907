"""The real DSL, and the cache on disk. None of this needs a GPU."""

import io
import struct
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from cutedsl.helpers import in_new_process
from elftools.elf.elffile import ELFFile

from bitlathe_cutedsl import _compiler
from bitlathe_cutedsl._runtime import TARGETS
from bitlathe_cutedsl._variant import ROW_TILES, SPANS, Variant

FRAME_SIZE, REGISTER_COUNT = 0x11, 0x2F
SMALL = Variant(2, 1, 1, "float16", "float16")


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        variants = [Variant(8, 32, 4, "bfloat16", "float32")]  # the widest codes and tile
        if metafunc.config.getoption("--full"):
            grid = product(range(1, 9), SPANS, ROW_TILES, ("float32", "bfloat16", "float16"))
            variants += [Variant(*fields, "float16") for fields in grid]
            variants += [Variant(8, span, 4, "bfloat16", "bfloat16", True) for span in SPANS]
        metafunc.parametrize("variant", variants, ids=str)


def cubin_in(file):
    data = file.read_bytes()
    cubin = ELFFile(io.BytesIO(data[data.index(b"\x7fELF", 1) :]))
    assert cubin["e_machine"] == "EM_CUDA"
    return cubin


def attributes(cubin):
    """`.nv.info` is a list of records: format, attribute, size and, in format 4, a payload."""
    data, found = cubin.get_section_by_name(".nv.info").data(), {}
    while data:
        form, attribute, size = struct.unpack_from("BBH", data)
        size = size if form == 4 else 0
        found[attribute] = int.from_bytes(data[8 : 4 + size], "little")  # after a symbol's index
        data = data[4 + size :]
    return found


@pytest.mark.parametrize("target", TARGETS)
def test_compiles_to_a_cubin_without_spills(variant, target):
    cubin = cubin_in(_compiler.object_file(variant, target))
    # Newer cubins have the target one byte higher in their flags.
    assert int(target[3:]) in (cubin["e_flags"] & 0xFF, cubin["e_flags"] >> 8 & 0xFF)
    found = attributes(cubin)
    assert found[FRAME_SIZE] == 0
    assert 0 < found[REGISTER_COUNT] <= 255


@pytest.mark.parametrize(
    ("fields", "target"),
    [
        ((2, 1, 4, "float32"), "sm_90"),
        ((6, 32, 1, "float32"), "sm_100"),
        ((6, 16, 2, "bfloat16"), "sm_120"),
    ],
)
def test_does_not_spill_to_fit_more_blocks(fields, target):
    test_compiles_to_a_cubin_without_spills(Variant(*fields, "float16"), target)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Starts with nothing loaded and an empty cache, and lists what is compiled."""
    from cutlass import cute

    real, seen = cute.compile, []

    def counting(launcher, variant, *arguments, options):
        seen.append(variant)
        return real(launcher, variant, *arguments, options=options)

    monkeypatch.setattr(cute, "compile", counting)
    monkeypatch.setattr(_compiler, "_loaded", {})
    monkeypatch.setenv("BITLATHE_CACHE", str(tmp_path / "a cache"))
    return seen


def test_threads_share_one_compilation(compilations):
    with ThreadPoolExecutor(4) as pool:
        launchers = list(pool.map(_compiler.launcher, [SMALL] * 4, ["sm_90"] * 4))
    assert compilations == [SMALL]
    assert all(launcher is launchers[0] for launcher in launchers)


def test_a_damaged_file_is_compiled_again(compilations):
    file = _compiler.object_file(SMALL, "sm_90")
    file.write_bytes(file.read_bytes()[:100])
    assert callable(_compiler.launcher(SMALL, "sm_90"))
    assert compilations == [SMALL, SMALL]


def test_works_where_the_cache_cannot_be_written(compilations, tmp_path):
    (tmp_path / "a cache").write_text("a file, in the folder's place")
    assert callable(_compiler.launcher(SMALL, "sm_90"))


@pytest.mark.parametrize("fact", ["require_package", "_processor"])
def test_another_version_or_processor_has_its_own_files(monkeypatch, fact):
    before = _compiler._fingerprint()
    monkeypatch.setattr(_compiler, fact, lambda *arguments: "another")
    assert _compiler._fingerprint.__wrapped__() != before


def test_another_process_loads_the_file_with_the_real_runtime():
    _compiler.object_file(SMALL, "sm_90")
    code = f"""
        import sys
        from bitlathe_cutedsl import _compiler
        from bitlathe_cutedsl._variant import Variant

        launcher = _compiler.launcher({SMALL!r}, "sm_90")
        assert "bitlathe_cutedsl._device" not in sys.modules
        try:
            launcher()
        except TypeError as error:
            print(error)
    """
    assert "Expects 13 parameters" in in_new_process(code).stdout
