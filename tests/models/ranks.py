"""What each process of test_distributed.py runs. Its argument is a folder to save in."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from weights.oracle import error, values

import bitlathe
from bitlathe.distributed import ColwiseParallel, RowwiseParallel

PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def mlp(hidden, **options):
    model = nn.Sequential(nn.Linear(40, hidden), nn.GELU(), nn.Linear(hidden, 24))
    bitlathe.quantize(model, exact=True, **options)
    return model


def check_against_whole(mesh, whole, plan):
    sharded = parallelize_module(copy.deepcopy(whole), mesh, plan)
    x = torch.randn(2, 4, 40, requires_grad=True)
    found, expected = sharded(x), whole(x)
    assert error(found, expected) < 1e-5
    grad = torch.randn_like(expected)
    found = torch.autograd.grad(found, (x, sharded[2].bias, sharded[0].bias), grad)
    grad_x, grad_last, grad_first = torch.autograd.grad(
        expected, (x, whole[2].bias, whole[0].bias), grad
    )
    assert max(map(error, found, (grad_x, grad_last, grad_first.chunk(2)[dist.get_rank()]))) < 1e-5
    return sharded


def check_styles(mesh):
    rank = dist.get_rank()
    # Shards that start on a group, inside one, and, with uneven sizes, inside a byte.
    for hidden, group_size in ((128, 64), (160, 64), (191, 32), (101, None)):
        for bits in range(1, 9):
            whole = mlp(hidden, bits=bits, group_size=group_size)
            sharded = check_against_whole(mesh, whole, PLAN)
            for index, dim in ((0, 0), (2, 1)):
                part = values(whole[index].weight).chunk(2, dim)[rank]
                assert torch.equal(values(sharded[index].weight), part)
    gathered = {
        "0": ColwiseParallel(output_layouts=Replicate()),
        "2": RowwiseParallel(input_layouts=Replicate()),
    }
    check_against_whole(mesh, mlp(191), gathered)

    whole, x = mlp(128, skip=["0"]), torch.randn(2, 4, 40)
    plan = PLAN | {"2": RowwiseParallel(output_layouts=Shard(1))}
    found = parallelize_module(copy.deepcopy(whole), mesh, plan)(x)
    assert error(found, whole(x).chunk(2, 1)[rank]) < 1e-5
    with pytest.raises(ValueError, match="starts at 100"):
        parallelize_module(mlp(200), mesh, PLAN)


def check_loading(mesh, folder):
    whole = mlp(160)
    if dist.get_rank() == 0:
        bitlathe.save(whole, folder)
    dist.barrier()
    packed, pack = [], bitlathe.QuantizedWeight._pack
    with torch.device("meta"):
        empty = mlp(160)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bitlathe.QuantizedWeight, "_pack", lambda *a: packed.append(a) or pack(*a))
        sharded = bitlathe.distributed.load(folder, mesh, PLAN, into=empty, exact=True)
    assert [info[:2] for stored, info, _ in packed if not stored.codes.is_meta] == [
        (80, 40),
        (24, 80),
    ]
    x = torch.randn(3, 40)
    assert error(sharded(x), whole(x)) < 1e-5
    with pytest.raises(ValueError, match="holds only a shard"):
        bitlathe.save(sharded, folder)


def check_data_parallel():
    model = nn.parallel.DistributedDataParallel(mlp(64))
    model(torch.full((40,), float(dist.get_rank()))).sum().backward()
    assert model.module[0].bits == 4
    assert torch.equal(model.module[2].bias.grad, torch.ones(24))


if __name__ == "__main__":
    torch.manual_seed(0)
    two = init_device_mesh("cpu", (2,))
    check_styles(two)
    check_loading(two, Path(sys.argv[1]))
    check_data_parallel()
    dist.destroy_process_group()
