"""A reader of docs/file-format.md's weights, which shares no code with bitlathe."""

import torch


def read_weight(tensors, name):
    version, bits, group_size, _n, k, _experts, transposed, _dtype, *more = tensors[name].tolist()
    zero, block_groups, *table = more if version == 2 else (-1, 0)
    stream = (tensors[f"{name}.codes"][..., None] >> torch.arange(8) & 1).flatten(-2)
    codes = (stream[..., : k * bits].unflatten(-1, (k, bits)) << torch.arange(bits)).sum(-1)
    levels = torch.tensor(table).view(torch.float64).float()[codes] if table else codes
    group = torch.arange(k) // (group_size or k)

    def for_each_column(stored):
        if not block_groups:
            return stored.float()[..., group]
        groups, run = int(group[-1]) + 1, group // block_groups
        factors = stored[..., groups:].flatten().clone()
        is_half = stored.shape[-1] == groups + 2 * (run[-1] + 1)
        factors = factors.view(torch.float16 if is_half else torch.float32).float()
        return stored.view(torch.int8)[..., group] * factors.view(*stored.shape[:-1], -1)[..., run]

    scales = for_each_column(tensors[f"{name}.scales"])
    offsets = for_each_column(tensors[f"{name}.offsets"]) if zero < 0 else -zero * scales
    values = scales * levels + offsets
    if f"{name}.perm" in tensors:
        columns = tensors[f"{name}.perm"].long().unsqueeze(-2).expand_as(values)
        values = values.scatter(-1, columns, values)
    return values.mT if transposed else values
