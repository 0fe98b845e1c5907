"""The memory of all sequences' caches, counted in bytes."""

from __future__ import annotations

import torch

from bitlathe._base.memory import free_bytes, size_text
from bitlathe_core.decoder import Page

_RESERVE = 32 << 20
"""Of the memory that is really free, what a cache leaves for a step's own work."""
_UNASKED = 1 << 20


class Pool:
    """Bytes return to it when the last state that refers to them is dropped."""

    def __init__(self, device: torch.device, budget: int | None = None) -> None:
        self.device, self.budget = device, budget
        self.used = 0
        self._granted = _UNASKED
        """How far `used` may rise before the system is asked again, which takes 0.3 ms."""

    def lease(self, nbytes: int) -> Lease:
        """Raises MemoryError if the budget or the system does not have that many bytes."""
        wanted = self.used + nbytes
        if self.budget is not None and wanted > self.budget:
            raise MemoryError(f"the cache of {size_text(self.budget)} is full")
        # The system grants memory that it does not have, and kills the process when that is used.
        if wanted > self._granted:
            spare = free_bytes(self.device) - _RESERVE
            if spare < wanted - self._granted:
                raise MemoryError(
                    f"the cache needs {size_text(wanted - self._granted)} more than its "
                    f"{size_text(self.used)}, and {size_text(max(spare, 0))} are free"
                )
            self._granted = max(wanted, self._granted + min(spare // 4, 256 << 20))
        return Lease(self, nbytes)

    def page(self, nbytes: int) -> PooledPage:
        try:
            return PooledPage(self.lease(nbytes))
        except RuntimeError as error:  # as torch's allocators say it
            raise MemoryError(f"the cache could not get {size_text(nbytes)} more") from error


class Lease:
    __slots__ = ("nbytes", "pool")

    def __init__(self, pool: Pool, nbytes: int) -> None:
        self.pool, self.nbytes = pool, nbytes
        pool.used += nbytes

    def __del__(self) -> None:
        self.pool.used -= self.nbytes


class PooledPage(Page):
    __slots__ = ("lease",)

    def __init__(self, lease: Lease) -> None:
        super().__init__(lease.nbytes, lease.pool.device)
        self.lease = lease
