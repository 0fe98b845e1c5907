"""What the CuTe DSL needs. A version is known-good once its PTX has passed conformance cases."""

from bitlathe_core.dsl import Gate

GATE = Gate(
    "cutedsl",
    packages={"nvidia-cutlass-dsl": "cutlass", "apache-tvm-ffi": "tvm_ffi"},
    known_good=("4.5.2", "4.9.0"),
)
