"""The examples of docs/arrayfire.md, on stand-ins with two devices."""

from arrayfire.stand_in.libraries import HERE, run_python

PROGRAM = """
import ctypes, torch, bitlathe
from arrayfire.helpers import integer_problem
from docs.pages import examples

x, weight, expected = integer_problem(3, 12, 200)
chosen = []

def model(x):
    chosen.append(bitlathe.explain(bitlathe.linear, x, weight).backend)
    return bitlathe.linear(x, weight)

for block in examples("docs/arrayfire.md"):
    exec(block.code)
assert chosen == ["arrayfire"]
assert torch.equal(y, expected)
assert backend.backend_type is BackendType.opencl
device = ctypes.c_int()
assert backend.clib.af_get_device(ctypes.byref(device)) == 0
print(device.value)
"""


def test_the_examples_run(stand_ins, tmp_path):
    stand_ins.install(tmp_path, "opencl", devices=2)
    assert run_python(PROGRAM, AF_PATH=tmp_path, PYTHONPATH=HERE.parents[1]).stdout == "1\n"
