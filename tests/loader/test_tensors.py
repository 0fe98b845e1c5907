"""What stands between a tensor and native code."""

import pytest
import torch

from bitlathe_core.format import WeightInfo
from bitlathe_core.tensors import address, aligned, check_memory, dtype_name

CPU = torch.device("cpu")


def test_names_and_addresses():
    tensor = torch.ones(4, dtype=torch.bfloat16)
    assert dtype_name(tensor.dtype) == "bfloat16"
    assert (address(None), address(tensor[1:]) - address(tensor)) == (0, 2)


def test_only_a_misaligned_view_is_copied():
    values = torch.arange(13.0)
    assert aligned(values, 16) is values
    copy = aligned(values[1:].view(3, 4).T, 16)
    assert (copy.data_ptr() % 16, copy.stride()) == (0, (1, 4))
    assert copy.T.flatten().tolist() == list(range(1, 13))


@pytest.mark.parametrize(
    "tensor",
    [torch.ones(5), torch.ones(6, device="meta"), torch.ones(2, 3).T, torch.ones(6).half()],
)
def test_memory_of_another_size_place_or_order_is_refused(tensor):
    with pytest.raises(ValueError, match="the foo kernels need 24 contiguous bytes on cpu, got a"):
        check_memory("foo", tensor, 24, CPU)


def test_a_freed_storage_is_refused_unless_nothing_is_read():
    tensor = torch.ones(6)
    check_memory("foo", tensor, 24, CPU)
    check_memory("foo", torch.ones(0), 0, CPU)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="with no memory behind it"):
        check_memory("foo", tensor, 24, CPU)


def test_the_sizes_of_a_stored_weight():
    assert WeightInfo(5, 100, 3, 48, torch.float16).stored_bytes == (5 * 38, 5 * 3 * 2, 5 * 3 * 2)
