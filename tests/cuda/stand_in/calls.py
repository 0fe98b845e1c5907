"""What the stand-ins share: C entry points made from methods, and a record of device memory."""

import ctypes
import weakref
from functools import partial

import numpy as np
import torch
from simt.program import Table
from torch.utils._python_dispatch import _disable_current_modes


class Refused(Exception):
    """Makes an entry point return a status."""

    def __init__(self, status, why):
        super().__init__(why)
        self.status = status


def require(condition, status, why):
    if not condition:
        raise Refused(status, why)


def entry_point(*parameters):
    def mark(method):
        method.signature = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)
        return method

    return mark


class StandIn:
    """Has the `address` of a Library, for each method that is marked as an entry point."""

    unexpected_status: int

    def __init__(self):
        self.errors = []
        self._callbacks = {}

    def address(self, symbol):
        method = getattr(self, symbol)

        def call(*arguments):
            try:
                with _disable_current_modes():  # a library's insides are hidden from torch
                    method(*arguments)
            except Exception as error:
                self.errors.append(error)
                print(f"{symbol}: {error!r}")
                return getattr(error, "status", self.unexpected_status)
            return 0

        callback = self._callbacks.setdefault(symbol, method.signature(call))
        return ctypes.cast(callback, ctypes.c_void_p).value


class Memory:
    """Remembers whose addresses were taken, to give each address its tensor's exact bounds."""

    _data_ptr = staticmethod(torch.Tensor.data_ptr)

    def __init__(self):
        self._taken = {}

    def data_ptr(self, tensor):
        start, key = self._data_ptr(tensor), id(tensor)
        if start and tensor.numel():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            end = start + tensor.itemsize * (1 + sum((size - 1) * step for size, step in steps))
            reference = weakref.ref(tensor, lambda _: self._taken.pop(key, None))
            self._taken[key] = start, end, reference
        return start

    def keeping_addresses(self, work):
        """The work, for later, when today's addresses must still lead to their tensors."""
        return partial(lambda _: work(), [it() for _, _, it in self._taken.copy().values()])

    def bytes_from(self, address):
        """From there to the end of a live tensor."""
        return _bytes(address, self._holder(address)[0])

    def pointer(self, address):
        """The same for a kernel, which may follow any address that it finds among int64 values."""
        end, tensor = self._holder(address)
        data = _bytes(address, end)
        if tensor.dtype != torch.int64:
            return data
        ends = {start: end for start, end, _ in sorted(self._taken.copy().values(), key=_bounds)}
        words = np.frombuffer(ctypes.string_at(address, end - address), np.int64)
        found = ((8 * int(at), int(words[at])) for at in (words >> 32 > 0).nonzero()[0])
        return Table(data, {at: _bytes(word, ends[word]) for at, word in found if word in ends})

    def _holder(self, address):
        live = (it for it in self._taken.copy().values() if it[0] <= address < it[1])
        for start, end, reference in sorted(live, key=lambda it: -it[1]):
            if (tensor := reference()) is not None and self._data_ptr(tensor) == start:
                return end, tensor
        raise ValueError(f"{address:#x} lies in no live tensor")


def _bounds(entry):
    return entry[:2]


def _bytes(start, end):
    return torch.frombuffer((ctypes.c_char * (end - start)).from_address(start), dtype=torch.uint8)
