"""All eight wheels in one environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from wheels.dist import VENDORS, VERSION

RUN = """
import torch, bitlathe
x, w = torch.ones(2, 128), bitlathe.quantize_weight(torch.ones(3, 128))
assert torch.allclose(bitlathe.linear(x, w), torch.tensor(128.0), rtol=1e-2)
assert bitlathe.explain(bitlathe.linear, x, w).backend == "cpu"
"""


def python(code, folder):
    command = [sys.executable, "-W", "error", "-c", code]
    env = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def pretend(folder, package, version):
    """Puts the metadata of another release of a package ahead of the real one."""
    real = Path(sysconfig.get_path("platlib"), f"{package}-{VERSION}.dist-info")
    file = shutil.copytree(real, folder / f"{package}-{version}.dist-info") / "METADATA"
    file.write_text(file.read_text("utf-8").replace(f"Version: {VERSION}", f"Version: {version}"))


def test_without_vendor_hardware_all_is_silent_and_the_cpu_runs(tmp_path):
    checks = f"""
assert bitlathe.__version__ == {VERSION!r}
found = {{status.name: status for status in bitlathe.backends()}}
for name in {VENDORS}:
    assert found[name].state == "absent", found[name]
    assert "wheel is not installed" not in found[name].reason, found[name]
"""
    done = python(RUN + checks, tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_backend_from_another_release_is_broken_and_says_what_to_upgrade(tmp_path):
    pretend(tmp_path, "bitlathe_cuda", "0.0.1")
    pretend(tmp_path, "bitlathe_mps", "99.0")
    done = python(RUN + "print(*bitlathe.backends(), sep='\\n')", tmp_path)
    assert done.returncode == 0, done.stderr
    cuda, mps = (line for line in done.stdout.splitlines() if "state='broken'" in line)
    assert f"bitlathe-cuda 0.0.1 and bitlathe {VERSION}" in cuda
    assert f"upgrade bitlathe-cuda to {VERSION}" in cuda
    assert "upgrade bitlathe to 99.0" in mps


@pytest.mark.parametrize(
    ("version", "wanted"), [("0.0.1", f"bitlathe-core to {VERSION}"), ("99.0", "bitlathe to 99.0")]
)
def test_a_core_from_another_release_stops_the_import(tmp_path, version, wanted):
    pretend(tmp_path, "bitlathe_core", version)
    last = python("import bitlathe", tmp_path).stderr.splitlines()[-1]
    assert last.startswith(f"ImportError: bitlathe-core {version} and bitlathe {VERSION}")
    assert last.endswith(f"upgrade {wanted}")
