"""What travels and what is held, against the formulas in docs/distributed.md."""

import sharding as s
import torch
import torch.distributed as dist
from sharding import FLOYD_VALUES, R, distribute
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn_dispatch as ad
from attn_dispatch.distributed import unchecked


class Watch(TorchDispatchMode):
    """Counts the bytes that other ranks send this one, and finds the largest allocation."""

    def __init__(self):
        super().__init__()
        self.received = self.largest = 0
        self.others = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        if func is torch.ops.c10d.alltoall_base_.default:
            sizes = args[3]
            self.received += (sum(sizes) - sizes[dist.get_rank()]) * args[0].element_size()
        elif func is torch.ops.c10d.allgather_.default:
            self.received += args[1][0].nbytes * (dist.get_world_size() - 1)
        elif "c10d" in func.namespace:
            self.others.append(func)
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.largest = max(self.largest, tensor.untyped_storage().nbytes())
        return result


def watch(op, named, placed):
    """The forward, the backward, and the sizes of what is saved between them."""
    named, saved = distribute(named, placed), []

    def save(tensor):
        saved.append(tensor.untyped_storage().nbytes())
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor)
    with unchecked(), hooks, Watch() as forward:
        out = ad.call(op, **named)
    leaves = [t for t in named.values() if getattr(t, "requires_grad", False)]
    with Watch() as backward:
        torch.autograd.grad(out, leaves, out.detach())
    assert forward.others == backward.others == []
    return forward, backward, saved


def nothing_travels():
    for op, placed in (
        ("block_sparse", {"q k v block_mask": 0}),
        ("sliding_chunk_2d", {"q k v": 1, "rel_bias global_bias": R}),
        ("split_k", {"q k v": 1}),
        ("floyd", {"q k_ij v_ij": 2, "k_jk v_jk": R}),
    ):
        forward, backward, _ = watch(op, getattr(s, op)(), placed)
        assert forward.received == backward.received == 0


def test_batch_and_head_splits_send_nothing(world):
    world.run(nothing_travels)


def ulysses_bytes():
    ranks = dist.get_world_size()
    named = s.qkv(2, 12, 6, 18, 18) | {"block_mask": s.flags(1, 1, 1)}
    forward, backward, _ = watch("block_sparse", named, {"q k v": 2})
    expected = 2 * (named["q"].nbytes + named["k"].nbytes) * (ranks - 1) // ranks**2
    assert forward.received == backward.received == expected


def test_ulysses_sends_each_tensor_once(world):
    world.run(ulysses_bytes)


def cache_bytes():
    for keys in (12, 120):
        named = s.qkv(2, 4, 2, 3, keys, torch.bfloat16)
        forward, backward, _ = watch("split_k", named, {"k v": 2, "q": R})
        assert forward.received == (dist.get_world_size() - 1) * 2 * 4 * 3 * (4 + 1) * 4
        assert backward.received == 0


def test_cache_stays_where_it_is(world):
    world.run(cache_bytes)


def floyd_bytes():
    ranks, named = dist.get_world_size(), s.floyd(1, 2, 12, 12, 12)
    whole = named["q"].nbytes
    forward, backward, saved = watch("floyd", named, {FLOYD_VALUES: 2})
    assert forward.received == 2 * whole * (ranks - 1) // ranks
    assert backward.received == 2 * forward.received
    assert forward.largest == backward.largest == max(saved) == whole // ranks
    assert sum(saved) == (6 * whole + whole // 4) // ranks  # Inputs, output and LSE.


def test_floyd_never_holds_a_whole_tensor(world):
    world.run(floyd_bytes)
