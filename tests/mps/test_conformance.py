from mps.machine import DEVICE

from bitlathe_core.testing import Conformance


class TestMps(Conformance):
    device = DEVICE
