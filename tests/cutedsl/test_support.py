from cutedsl.helpers import DEVICE

from docs import support


def test_the_support_tables_have_this_backends_answers(backend):
    support.check({"": backend}, DEVICE)
