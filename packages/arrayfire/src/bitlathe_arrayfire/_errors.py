"""The error that native calls raise."""

from bitlathe_core.errors import BitlatheError


class ArrayFireError(BitlatheError, RuntimeError):
    """A call into ArrayFire or OpenCL failed. The message includes the library's own."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code
        """ArrayFire's `af_err`, or OpenCL's status, which is negative; 0 if neither reported it."""
