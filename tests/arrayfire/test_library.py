"""ArrayFire's rules that we rely on. Under AF_PATH, these hold the stand-in to the real thing."""

import ctypes
import pickle

import pytest
import torch
from arrayfire.helpers import memory

from bitlathe_arrayfire import ArrayFireError, BackendType, _arrays, _runtime, get_backend


@pytest.fixture
def put(kind):
    device = _runtime.current().device()
    return lambda *shape, dtype=torch.float32: _arrays.upload(
        device, torch.ones(shape, dtype=dtype)
    )


REFUSED = {
    "no elements": (203, lambda put: put(0, 3)),
    "inner sizes": (203, lambda put: put(3, 2).matmul(put(2, 4), False, False)),
    "mixed product": (205, lambda p: p(2, 2).matmul(p(2, 2, dtype=torch.int32), False, False)),
    "integer product": (204, lambda p: (a := p(2, 2, dtype=torch.int32)).matmul(a, False, False)),
    "batches": (207, lambda put: put(2, 2, 2).matmul(put(3, 2, 2), False, False)),
    "broadcast": (203, lambda put: put(2) * put(3)),
    "float shift": (204, lambda put: put(2) >> put(2)),
    "reshape": (203, lambda put: put(6).reshape((4, 1, 1, 1))),
    "slice": (203, lambda put: put(6).slice(0, 2, 7)),
    "matrix of indices": (202, lambda put: put(6).take(0, put(2, 2, dtype=torch.int32))),
    "complex to real": (204, lambda put: put(2, dtype=torch.complex64).cast(0)),
}


@pytest.mark.parametrize(("code", "call"), REFUSED.values(), ids=REFUSED)
def test_refusals_become_exceptions_with_arrayfires_message(put, code, call):
    with pytest.raises(ArrayFireError, match=rf"(?s)^af_\w+ failed .* {code}, \w.*: \w") as caught:
        call(put)
    assert caught.value.code == pickle.loads(pickle.dumps(caught.value)).code == code


def test_af_matmul_itself_leaks_the_result_of_a_product_that_it_refuses(put):
    a, b = put(3, 2), put(2, 4)
    before = memory().used_buffers
    with pytest.raises(ArrayFireError):
        a.matmul(b, False, False)
    assert memory().used_buffers == before + 1


def test_only_evaluated_arrays_take_memory(put):
    a = put(64, 256)
    before = memory().used_bytes
    lazy = (a.reshape((128, 128, 1, 1)).slice(0, 0, 64) + put(1)) * put(1)
    assert memory().used_bytes == before + 2 * 1024  # the scalars, rounded up
    lazy.evaluate()
    assert _arrays.download(lazy, (128, 64), torch.float32).eq(2).all()
    assert before + 128 * 64 * 4 <= memory().used_bytes <= before + 128 * 64 * 4 + 2 * 1024


def test_released_memory_is_kept_until_it_is_collected(put):
    device = _runtime.current().device()
    device.free_idle()
    put(4096)
    assert device.api.idle_bytes() == 4 * 4096
    device.free_idle()
    assert device.api.idle_bytes() == 0


def test_download_checks_the_size_and_type(put):
    for shape, dtype in (((3,), torch.float32), ((4,), torch.uint8)):
        with pytest.raises(ValueError, match="another size or type"):
            _arrays.download(put(4), shape, dtype)


def test_queries(kind):
    backend, array, one = get_backend(), ctypes.c_void_p(), ctypes.c_float(1)
    assert backend.backend_type is kind
    active, available = backend.get_active_backend(), backend.get_available_backends()
    if kind is BackendType.unified:
        assert {active, BackendType.cpu, BackendType.opencl} <= set(available)
    else:
        assert [active] == available == [kind]
    assert backend.get_backend_count() == len(available)

    size = ctypes.byref(ctypes.c_longlong(1))
    assert backend.clib.af_create_array(ctypes.byref(array), ctypes.byref(one), 1, size, 0) == 0
    assert (backend.get_backend_id(array), backend.get_device_id(array)) == (active, 0)
    assert backend.clib.af_release_array(array) == 0
    for query in (backend.get_backend_id, backend.get_device_id):
        with pytest.raises(TypeError, match="got 12345; pass an af_array"):
            query(12345)
        with pytest.raises(ValueError, match="null"):
            query(ctypes.c_void_p())
