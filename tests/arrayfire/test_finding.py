"""Finding and choosing a library. Each test is a new process that sees only stand-ins."""

import pytest
from arrayfire.stand_in.libraries import empty_library, run_python

WHICH = "b = af.get_backend(); print(b.backend_type.name, b.library.found_via, b.library.path)"
LOADED = "print(open('/proc/self/maps').read())"
FAILURE = """
try:
    {}
except Exception as error:
    print(type(error).__name__, getattr(error, "absent", ""), error)
"""


def which(**settings):
    return run_python(WHICH, **settings).stdout.split()


def test_the_names_and_values_are_arrayfires():
    out = run_python("print([(kind.name, kind.value) for kind in BackendType])").stdout
    assert out == "[('cuda', 2), ('opencl', 4), ('oneapi', 8), ('cpu', 1), ('unified', 0)]\n"


def test_import_loads_nothing(stand_ins, tmp_path):
    stand_ins.install(tmp_path, "cpu")
    done = run_python(LOADED, AF_PATH=tmp_path, AF_VERBOSE_LOADS=1)
    assert "libafcpu" not in done.stdout
    assert "bitlathe_arrayfire/_native" not in done.stdout
    assert done.stderr == ""


def test_the_order_of_backends(stand_ins, tmp_path):
    for kind in ("cpu", "oneapi", "opencl", "cuda"):
        path = stand_ins.install(tmp_path / "lib", "unified", kind)
        assert which(AF_PATH=tmp_path) == [kind, "AF_PATH", str(path)]


def test_the_order_of_places(stand_ins, tmp_path):
    settings = {"LD_LIBRARY_PATH": tmp_path / "system"}
    path = stand_ins.install(tmp_path / "system", "cpu")
    assert which(**settings) == ["cpu", "system", str(path)]

    settings["PYTHONPATH"] = tmp_path / "site"
    path = stand_ins.install(tmp_path / "site/arrayfire_wrapper/binaries", "cpu")
    (path.parents[1] / "__init__.py").write_text("raise SystemExit('it must not be imported')")
    assert which(**settings) == ["cpu", "default", str(path)]

    path = stand_ins.install(tmp_path / "site/other/binaries", "cpu")
    (tmp_path / "site/other-1.dist-info").mkdir()
    (tmp_path / "site/other-1.dist-info/RECORD").write_text("other/binaries/libafcpu.so.3,,\n")
    assert which(**settings) == ["cpu", "wheel", str(path)]

    for subfolder in ("lib", "lib64"):
        path = stand_ins.install(tmp_path / "root" / subfolder, "cpu")
        assert which(AF_PATH=tmp_path / "root", **settings) == ["cpu", "AF_PATH", str(path)]


def test_the_default_folders():
    source = "print(*af._libraries.default_folders()[-4:], sep='|')"
    out = run_python(source, PROGRAMFILES="D:/Programs").stdout
    assert out == "/opt/arrayfire-3|/opt/arrayfire|/usr/local|D:/Programs/ArrayFire/v3\n"


def test_the_current_folder_is_not_searched(stand_ins, tmp_path):
    for folder in ("", "lib", "arrayfire_wrapper/binaries"):
        stand_ins.install(tmp_path / "here" / folder, "cuda")
    stand_ins.install(tmp_path / "root", "cpu", "unified")
    source = WHICH + FAILURE.format("af.set_backend(BackendType.unified)") + LOADED
    out = run_python(source, cwd=tmp_path / "here", AF_PATH=tmp_path / "root").stdout
    assert out.startswith("cpu")
    assert "libafcuda.so.3: rejected: the unified library would load it; run from another" in out
    assert out.count("libafcuda") == 1


def test_bad_libraries_are_passed_over_and_reported(stand_ins, tmp_path):
    stand_ins.install(tmp_path, "cuda", devices=0)
    stand_ins.install(tmp_path, "opencl", minor_version=6)
    cut = stand_ins.install(tmp_path, "cpu", "unified", "oneapi")
    cut.write_bytes(cut.read_bytes()[:5000])
    source = f"{WHICH}\nprint(*af._runtime.passed_over, sep='\\n')"
    source += FAILURE.format("af.set_backend(BackendType.unified)")
    chosen, cuda, opencl, oneapi, *unified = run_python(source, AF_PATH=tmp_path).stdout.split("\n")
    assert chosen.startswith("cpu")
    assert cuda.endswith("libafcuda.so.3: it loads, but has no device")
    assert opencl.endswith("its version is 3.6.0, and >=3.8,<4 is needed")
    assert "truncated" in oneapi
    assert "".join(unified).count("the unified library might load it") == 2


def test_a_failed_set_backend_raises_with_every_attempt_and_changes_nothing(stand_ins, tmp_path):
    stand_ins.install(tmp_path, "cpu")
    stand_ins.install(tmp_path, "cuda", devices=0)
    empty_library(tmp_path / "libafopencl.so.3")
    source = "af.set_backend(BackendType.cpu)"
    for value in ("BackendType.cuda", "BackendType.opencl", "BackendType.oneapi", "'cpu'"):
        source += FAILURE.format(f"af.set_backend({value})") + f"{WHICH}; print('=')"
    *reports, _ = run_python(source, AF_PATH=tmp_path).stdout.split("=\n")
    assert all(report.splitlines()[-1].startswith("cpu AF_PATH") for report in reports)
    no_device, broken, missing, not_a_type = reports
    assert no_device.startswith("BackendAbsent  afcuda has no device")
    assert broken.startswith("LibraryNotFound False")
    assert "lacks the symbols af_get_version" in broken
    assert missing.startswith("LibraryNotFound True")
    for step in ("AF_PATH", "process", "wheel", "conda", "default", "system"):
        assert f"[{step}]" in missing
    assert not_a_type.startswith("TypeError  set_backend: got 'cpu'; pass one of BackendType.cuda")


def test_with_no_library_or_no_device(stand_ins, tmp_path):
    source = FAILURE.format("af.get_backend()")
    out = run_python(source).stdout
    assert out.startswith("LibraryNotFound True The library ArrayFire was not found")
    assert "libafcuda.so.3 or libafopencl.so.3" in out
    assert "arrayfire.com" in out
    stand_ins.install(tmp_path, "cuda", "unified", devices=0)
    out = run_python(source, AF_PATH=tmp_path).stdout
    assert out.startswith("BackendAbsent  ArrayFire has no device")
    assert "couldn't locate any backends" in out


def test_the_unified_library_gets_the_backends_that_we_found(stand_ins, tmp_path):
    stand_ins.install(tmp_path, "cpu", "oneapi", "unified")  # it would look only in lib and lib64
    stand_ins.install(tmp_path, "cuda", devices=0)
    source = """
        backend = af.get_backend()
        af.set_backend(BackendType.unified)
        print(backend.backend_type.name, backend.library.version, backend.get_backend_count())
        print(backend.get_active_backend().name, *backend.get_available_backends())
    """
    out = run_python(source, AF_PATH=tmp_path).stdout
    assert out == "unified 3.10.0 2\noneapi BackendType.oneapi BackendType.cpu\n"


@pytest.mark.parametrize("beside", [False, True])
def test_what_is_loaded_with_the_cuda_library(stand_ins, tmp_path, beside):
    root, toolkit = tmp_path / "af/lib64", tmp_path / "cuda/lib64"
    imports = [empty_library(toolkit / name) for name in ("libcufft.so.91", "libnvrtc.so.92")]
    stand_ins.install(root, "cuda", needs=imports)
    builtins = [
        empty_library(f / "libnvrtc-builtins.so.92.1") for f in [toolkit, root][: 1 + beside]
    ]
    forge = empty_library(root / "libforge.so.1")
    out = run_python(f"{WHICH}\n{LOADED}", AF_PATH=root.parent, CUDA_PATH=toolkit.parent).stdout
    assert out.startswith("cuda")
    assert all(str(path) in out for path in (*imports, builtins[-1], forge))
    assert (str(builtins[0]) in out) != beside

    out = run_python(FAILURE.format("af.get_backend()"), AF_PATH=root.parent).stdout
    assert out.startswith("LibraryNotFound False")
    assert "libcufft.so.91" in out


def test_verbose_loads(stand_ins, tmp_path):
    path = stand_ins.install(tmp_path, "cpu")
    assert run_python(WHICH, AF_PATH=tmp_path, AF_VERBOSE_LOADS=0).stderr == ""
    lines = run_python(WHICH, AF_PATH=tmp_path, AF_VERBOSE_LOADS=1).stderr.splitlines()
    assert {"Attempting to load afcuda", "Unable to load afcuda", f"Loaded {path}"} <= set(lines)
    assert lines[-1] == "Setting cpu as backend."
