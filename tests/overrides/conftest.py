import pytest
import torch

WATCHED = ("mul.Tensor", "mul.out", "mul_.Tensor", "add.Tensor", "linear", "_to_copy")


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    def tables():
        return [torch._C._dispatch_dump_table(f"aten::{name}") for name in WATCHED]

    before = tables()
    yield
    assert tables() == before
