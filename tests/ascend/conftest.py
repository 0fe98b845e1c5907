"""With an NPU, the tests use it. Without one, the real torch_npu runs over the stand-ins."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from ascend.stand_in import cann

HAS_NPU = any(Path("/dev").glob("davinci[0-9]*"))

if not HAS_NPU:  # This comes first, since `import torch` loads torch_npu, and that needs CANN.
    root = Path(tempfile.mkdtemp(prefix="cann-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    os.environ |= cann.install(root)
    os.environ["STAND_IN_CHIP"] = "Ascend950PR_9599"
    os.environ["BITLATHE_CACHE"] = str(root / "cache")
    # Each tensor gets an allocation of its own, so that the sanitizer knows where it ends.
    os.environ["PYTORCH_NO_NPU_MEMORY_CACHING"] = "1"
    os.environ["TASK_QUEUE_ENABLE"] = "1"  # the default
    cann.load(root)

import torch  # noqa: E402
import torch_npu  # noqa: E402, F401
from ascend.stand_in.npu import Npu  # noqa: E402

from bitlathe_ascend._backend import AscendBackend  # noqa: E402

NPU = None if HAS_NPU else Npu()


def pytest_configure(config):
    config.addinivalue_line("markers", "simt: needs a chip with SIMT")


def pytest_collection_modifyitems(config, items):
    """On hardware, leaves out the tests that look into the stand-in, or need another chip."""
    has_simt = AscendBackend().has_simt

    def applies(item):
        if HAS_NPU and "stand_in" in item.fixturenames:
            return False
        return has_simt or not item.get_closest_marker("simt")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


def pytest_terminal_summary(terminalreporter):
    where = "hardware" if HAS_NPU else "a stand-in, with no hardware"
    terminalreporter.write_line(f"{torch.npu.get_device_name()}: {where}")


@pytest.fixture
def stand_in():
    """The stand-in NPU, once the backend has passed its self-test, with no calls on record."""
    import bitlathe

    bitlathe.explain(bitlathe.mul, torch.empty(1, device="npu"), 2)
    NPU.calls.clear()
    yield NPU
    NPU.refuse_launches, NPU.run_kernels = False, True
    NPU.delay_queue(0)


@pytest.fixture(autouse=True)
def _no_faults():
    yield
    torch.npu.synchronize()
    if NPU and NPU.faults:
        faults, NPU.faults = NPU.faults, []
        pytest.fail("\n".join(faults), pytrace=False)
