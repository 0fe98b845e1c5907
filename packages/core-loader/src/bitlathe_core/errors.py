"""The errors and warnings that every bitlathe package shares."""

__all__ = ["BackendAbsent", "BitlatheError", "CheckpointError", "FallbackWarning", "NoBackendError"]


class BitlatheError(Exception):
    """The base of bitlathe's own errors. Bad arguments raise ValueError or TypeError instead."""


class NoBackendError(BitlatheError):
    """No permitted backend can run a call. The message gives each one's reason."""


class CheckpointError(BitlatheError):
    """Stored weights are missing, damaged or of a kind that cannot be read."""


class BackendAbsent(BitlatheError):
    """Raised by a backend's probe when this machine lacks its library or device."""


class FallbackWarning(UserWarning):
    """A call runs on a slower backend than the one that was expected or asked for."""
