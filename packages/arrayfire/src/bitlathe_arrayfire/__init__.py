"""bitlathe's ArrayFire backend. Importing it loads no library."""

from bitlathe_arrayfire.errors import ArrayFireError
from bitlathe_arrayfire.libraries import BackendType
from bitlathe_arrayfire.selection import Backend, get_backend, set_backend

__all__ = ["ArrayFireError", "Backend", "BackendType", "get_backend", "set_backend"]
