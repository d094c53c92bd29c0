"""What each rank runs: builds calls, shards them, and compares them with one process."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import attn_dispatch as ad

R = None  # Replicated, where an int is the axis that is sharded.
FLOYD_VALUES = "q k_ij v_ij k_jk v_jk"


@functools.cache
def mesh_of(ndim=1):
    return init_device_mesh("cpu", (dist.get_world_size(),) if ndim == 1 else (2, 2))


def placements_of(axes):
    axes = axes if isinstance(axes, tuple) else (axes,)
    return [Replicate() if axis is R else Shard(axis) for axis in axes]


def shard(tensor, axes):
    """A leaf DTensor. Every rank has the same `tensor`, so nothing is sent."""
    placements = placements_of(axes)
    mesh = mesh_of(len(placements))
    sharded = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
    return sharded.requires_grad_(tensor.requires_grad)


def distribute(named, placed):
    """`placed` maps names, several to a key, to axes. Other arguments stay as they are."""
    axes = {name: axis for names, axis in placed.items() for name in names.split()}
    return named | {name: shard(named[name], axis) for name, axis in axes.items()}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def values(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def flags(*shape):
    return torch.rand(shape) < 0.7


def qkv(batch, heads, kv_heads, queries, keys, dtype=torch.float64):
    k, v = (values(batch, kv_heads, keys, 4, dtype=dtype) for _ in "kv")
    return {"q": values(batch, heads, queries, 4, dtype=dtype), "k": k, "v": v}


def floyd(batch=2, heads=3, rows=5, columns=7, pivots=4, dtype=torch.float64):
    sides = [(rows, columns), *[(rows, pivots)] * 2, *[(pivots, columns)] * 2]
    tensors = (values(batch, heads, *side, 4, dtype=dtype) for side in sides)
    return dict(zip(FLOYD_VALUES.split(), tensors, strict=True))


def block_sparse(batch=4, heads=6, kv_heads=6):
    return qkv(batch, heads, kv_heads, 11, 14) | {
        "block_mask": flags(batch, heads, 3, 4),
        "kv_block_sizes": torch.randint(0, 5, (batch, 4)),
        "block_size": 4,
    }


def sliding_tile(batch=4, heads=6, kv_heads=6, dtype=torch.float64):
    windows = [(1, 1, 1), (1, 3, 1), (2, 1, 1), (1, 1, 2), (2, 3, 1), (1, 3, 2), (2, 1, 2)]
    return qkv(batch, heads, kv_heads, 29, 29, dtype) | {
        "canvas": (2, 3, 4),
        "tile": (1, 1, 2),
        "window": windows[:heads],
        "order": "tile",
        "text_len": torch.tensor([5, 0, 2, 4][:batch]),
    }


def sliding_chunk_2d(batch=4, heads=6, kv_heads=6):
    biases = {"rel_bias": values(heads, 7, 7), "global_bias": values(heads, 2)}
    options = {"grid": (5, 3), "window": 2, "num_global": 2}
    return qkv(batch, heads, kv_heads, 17, 17) | biases | options


def split_k(batch=4, heads=6, kv_heads=6, queries=3, dtype=torch.float64):
    """Ragged and left-padded rows, with NaN wherever there is no key."""
    named = qkv(batch, heads, kv_heads, queries, 13, dtype)
    starts, lens = torch.tensor([[0, 3, 9, 4][:batch], [13, 8, 11, 4][:batch]])
    places = torch.arange(13)[:, None]
    unused = (places < starts.view(-1, 1, 1, 1)) | (places >= lens.view(-1, 1, 1, 1))
    for name in "kv":
        named[name].detach().masked_fill_(unused, torch.nan)
    return named | {"kv_lens": lens, "kv_starts": starts}


def paged(batch=4, heads=6, kv_heads=6, queries=3):
    named = split_k(batch, heads, kv_heads, queries)
    table = torch.randperm(batch * 4).view(batch, 4)
    for name in "kv":
        pages = torch.nn.functional.pad(named[name].detach(), (0, 0, 0, 3), value=torch.nan)
        pages = pages.unflatten(2, (4, 4)).transpose(1, 2).flatten(0, 1)
        named[name] = pages[table.flatten().argsort()].requires_grad_()
    past_the_end = torch.arange(0, 16, 4) >= named["kv_lens"][:, None]
    return named | {"page_table": table.masked_fill(past_the_end, -7)}


def compare(op, named, placed, output=..., run=ad.call, flag="return_lse", **tolerance):
    """Results and gradients equal those of one process, on this rank's own replica too."""
    sharded = distribute(named, placed)
    expected, results = (f(op, **n, **{flag: True}) for f, n in ((ad.call, named), (run, sharded)))
    for result, wanted in zip(results, expected, strict=True):
        assert isinstance(result, DTensor)
        if output is not ...:
            assert list(result.placements) == placements_of(output)
        assert result.requires_grad == wanted.requires_grad
        torch.testing.assert_close(result.full_tensor(), wanted, **tolerance)

    names = [name for name, value in named.items() if getattr(value, "requires_grad", False)]
    count = sum(result.requires_grad for result in expected)
    upstream = [torch.randn_like(t).masked_fill(t.isinf(), 0) for t in expected[:count]]
    sharded_upstream = [
        distribute_tensor(grad, result.device_mesh, result.placements, src_data_rank=None)
        for grad, result in zip(upstream, results, strict=False)
    ]
    wanted = torch.autograd.grad(expected[:count], [named[n] for n in names], upstream)
    grads = torch.autograd.grad(results[:count], [sharded[n] for n in names], sharded_upstream)
    got = {name: whole(grad) for name, grad in zip(names, grads, strict=True)}
    torch.testing.assert_close(got, dict(zip(names, wanted, strict=True)), **tolerance)
