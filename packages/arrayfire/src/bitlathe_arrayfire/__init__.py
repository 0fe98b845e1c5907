"""bitlathe's ArrayFire backend. Importing it loads no library."""

from bitlathe_arrayfire._errors import ArrayFireError
from bitlathe_arrayfire._libraries import BackendType
from bitlathe_arrayfire._selection import Backend, get_backend, set_backend

__all__ = ["ArrayFireError", "Backend", "BackendType", "get_backend", "set_backend"]
