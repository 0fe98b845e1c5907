"""bitlathe's backend for NVIDIA's CuTe DSL, and the gate for your own kernels in it."""

from bitlathe_cutedsl._gate import GATE as _GATE

__all__ = [
    "deregister_op_overrides",
    "register_op_override",
    "runtime_available",
    "runtime_version",
]

runtime_available = _GATE.runtime_available
runtime_version = _GATE.runtime_version
register_op_override = _GATE.register_op_override
deregister_op_overrides = _GATE.deregister_op_overrides
