"""bitlathe's backend for NVIDIA GPUs. Importing it loads no library and touches no driver."""

__all__ = ["error_message", "is_available"]


def is_available() -> bool:
    """Whether torch has a supported GPU, and the driver, cuBLASLt and NVRTC all load."""
    return not error_message()


def error_message() -> str:
    """Everything that keeps the backend from running, with the fixes. Empty if nothing does."""
    from bitlathe_cuda._runtime import problems

    return "\n".join(map(str, problems()))
