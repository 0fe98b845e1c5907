from bitlathe_ascend._backend import AscendBackend
from docs import support


def test_the_support_tables_have_this_backends_answers():
    """The answers follow from the chip's name. A probe would only compile the kernels."""
    chips = {"on a 950": "Ascend950PR_9599", "on an Atlas A2": "Ascend910B4"}
    support.check({name: AscendBackend(chip) for name, chip in chips.items()}, "npu:0")
