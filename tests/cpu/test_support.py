from bitlathe_cpu._backend import CpuBackend
from docs import support


def test_the_support_tables_have_this_backends_answers():
    backend = CpuBackend()
    backend.probe()
    support.check({"": backend}, "cpu")
