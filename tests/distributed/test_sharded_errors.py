"""A call that fails anywhere raises on every rank, and leaves the group usable."""

import contextlib
import itertools
import types
from unittest import mock

import pytest
import sharding as s
import torch
import torch.distributed as dist
from sharding import FLOYD_VALUES, R, distribute
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

import attn_dispatch as ad
import attn_dispatch_reference
from attn_dispatch import plugin
from attn_dispatch.distributed import unchecked
from attn_dispatch.ops import split_k
from attn_dispatch.testing import plugged_in

SPLITS = {
    "batch": ("block_sparse", {"q k v": 0}),
    "ulysses": ("sliding_tile", {"q k v": 2}),
    "cache": ("split_k", {"k v": 2}),
    "rows": ("floyd", {FLOYD_VALUES: 2}),
}


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


@contextlib.contextmanager
def refused(match, kind=ad.InvalidInputError):
    with pytest.raises(kind, match=match):
        yield
    # A rank that had missed a collective, or made one too many, would garble this one.
    ranks = torch.ones(3)
    dist.all_reduce(ranks)
    assert ranks.tolist() == [dist.get_world_size()] * 3


def refuses(match, op, named, placed):
    sharded = distribute(named, placed)
    with refused(match):
        ad.call(op, **sharded)


def impossible_splits():
    refuses(r"`q` is placed as Shard\(dim=3\)", "sliding_tile", s.sliding_tile(), {"q k v": 3})
    refuses(
        r"`k` .* expected Shard\(0\) or Rep", "block_sparse", s.block_sparse(), {"q": 0, "k": 1}
    )
    refuses(r"`v` .* expected Shard\(2\) or Rep", "split_k", s.split_k(), {"k": 2, "v": 1})
    refuses(r"`q` is placed as Shard\(dim=3\)", "floyd", s.floyd(), {FLOYD_VALUES: 3})
    refuses(r"`k_jk` is placed as Shard\(dim=3\)", "floyd", s.floyd(), {"q": 2, "k_jk": 3})
    refuses("keep the groups whole", "split_k", s.split_k(kv_heads=1), {"q k v": 1})
    refuses("`k` has 4 heads", "split_k", s.split_k(kv_heads=4), {"q k v": 0})
    refuses(
        "`window` has 1 triples",
        "sliding_tile",
        s.sliding_tile() | {"window": [(1,) * 3]},
        {"q": 1},
    )

    named = s.block_sparse()
    unsummed = DTensor.from_local(named["q"], s.mesh_of(), [Partial()])
    refuses("`q` is placed as Partial", "block_sparse", named | {"q": unsummed}, {})


def test_impossible_splits(world):
    world.run(impossible_splits)


def impossible_on_a_square():
    refuses("tokens split over several", "sliding_tile", s.sliding_tile(), {"q k v": (2, 2)})
    refuses("pivots split over several", "floyd", s.floyd(), {FLOYD_VALUES: (2, 2)})
    refuses("on only some", "block_sparse", s.block_sparse(), {"q": (0, 0), "k v": (R, 0)})
    refuses("expected all DTensors on", "block_sparse", s.block_sparse(), {"q": (0, 1), "k": 0})
    scale = {"scale": "large" if is_last() else 1.0}
    refuses("`scale` is 'large'", "sliding_tile", s.sliding_tile() | scale, {"q k v": (0, 2)})


def test_impossible_splits_of_a_two_dimensional_mesh(square):
    square.run(impossible_on_a_square)


def one_rank_differs(split):
    op, placed = SPLITS[split]
    last = dist.get_world_size() - 1
    named = distribute(getattr(s, op)(), placed)
    where = "" if is_last() else f"On rank {last}, "
    for changes, match in (
        ({"scale": "large"}, f"^{where}{op}: `scale` is 'large'"),
        ({"q": named["q"].float()}, f"^{where}{op}: `k.*` has dtype"),
        ({"scael": 1.0}, f"^{where}{op}: unknown option `scael`"),
        ({"backend": "nowhere"}, "unknown backend 'nowhere'"),
        ({"scale": 0.25}, f"`scale` is 0.5 on rank 0, but 0.25 on rank {last}"),
        ({"return_lse": True}, "`return_lse` is False on rank 0, but True"),
        ({"q": named["q"].detach()}, "`q` is .*needing a gradient. on rank 0"),
    ):
        with refused(match):
            ad.call(op, **(named | changes if is_last() else named))
    with refused("needing a gradient"), torch.set_grad_enabled(not is_last()):
        ad.call(op, **named)
    s.compare(op, getattr(s, op)(), placed)


@pytest.mark.parametrize("split", SPLITS)
def test_one_rank_makes_another_call(world, split):
    world.run(one_rank_differs, split)


def different_plans():
    refuses("`q` is .*Shard", "sliding_tile", s.sliding_tile(), {"q k v": 2 if is_last() else 0})
    op, placed = SPLITS["rows" if is_last() else "cache"]
    refuses("`op` is split_k on rank 0, but floyd", op, getattr(s, op)(), placed)


def test_ranks_that_would_run_different_collectives(world):
    world.run(different_plans)


def bad_values():
    named = s.split_k(batch=3)
    named["kv_lens"][2] = 14
    refuses("`kv_lens` holds 14", "split_k", named, {"q k v kv_lens": 0})
    refuses("`kv_lens` holds 14; expected values from 0 to 13", "split_k", named, {"k v": 2})
    named = s.paged()
    named["page_table"][0, 0] = 16 if is_last() else 0
    refuses("`page_table` holds 16", "split_k", named, {"k v": 0})
    named = s.sliding_tile()
    named["text_len"][0] = 6 if is_last() else 0
    refuses("`text_len` holds 6", "sliding_tile", named, {"q k v": 2})


def test_bad_values_on_one_rank(world):
    world.run(bad_values)


def misshapen_shards():
    local = s.values(2, 2, 4 if is_last() else 2, 4)
    guessed = DTensor.from_local(local, s.mesh_of(), [Shard(2)])
    with refused("needs `shape` and `stride`"):
        ad.split_k(s.values(2, 2, 1, 4), guessed, guessed)
    full = torch.empty(2, 2, 2 * dist.get_world_size() + 2, 4)
    stated = DTensor.from_local(
        local, s.mesh_of(), [Shard(2)], shape=full.shape, stride=full.stride()
    )
    with refused(r"`k` has a local tensor of shape .* `torch.chunk`"):
        ad.split_k(s.values(2, 2, 1, 4), stated, stated)


def test_shards_that_dtensor_cannot_describe(world):
    world.run(misshapen_shards)


def odd_meshes():
    q = s.values(1, 1, 1, 4)
    mesh = DeviceMesh("cpu", [0, 1])
    pair = DTensor.from_local(q, mesh)
    with pytest.raises(ad.InvalidInputError, match="not in") if is_last() else unchecked():
        ad.split_k(pair, pair, pair)
    shuffled = DTensor.from_local(q, DeviceMesh("cpu", [0, 2, 1]))
    with refused("not in the order"):
        ad.split_k(shuffled, shuffled, shuffled)


def test_meshes_that_omit_or_reorder_ranks(worlds):
    worlds[3].run(odd_meshes)


def failing_kernel(split):
    def run(problem, args, result):
        if is_last():
            raise MemoryError("no room")
        result.out.zero_()
        result.lse.zero_()

    op, placed = SPLITS[split]
    [reference] = attn_dispatch_reference.attn_dispatch_backends()
    model = next(k for k in reference.kernels if (k.op, k.direction) == (op, "forward"))
    kernel = plugin.Kernel(**vars(model) | {"run": run})
    backend = plugin.Backend(name="frail", api_version=1, kernels=(kernel,))
    hooks = types.SimpleNamespace(attn_dispatch_backends=plugin.hookimpl(lambda: [backend]))
    named = distribute(s.block_sparse(batch=6) if split == "batch" else getattr(s, op)(), placed)
    with plugged_in(hooks):
        with refused("no room", MemoryError if is_last() else RuntimeError), torch.no_grad():
            ad.call(op, **named, backend="frail")
        with refused("backward", ad.NoBackendError):
            ad.call(op, **named, backend="frail" if is_last() else None)


@pytest.mark.parametrize("split", SPLITS)
def test_kernel_fails_or_is_missing_on_one_rank(world, split):
    world.run(failing_kernel, split)


def other_entry_points():
    named = distribute(s.split_k(), {"q k v": 0})
    out, lse = ad.split_k(**named, return_lse=True)
    with refused("`backward` takes no DTensors", NotImplementedError):
        ad.backward("split_k", out, **named, out=out, lse=lse)
    with refused("`backward` takes no DTensors", NotImplementedError):
        ad.backward("split_k", out, **s.split_k(), out=out.to_local(), lse=lse.to_local())
    with refused("`explain` takes no DTensors", NotImplementedError):
        ad.explain("split_k", **named)

    fields = {name: getattr(split_k.SPEC, name) for name in split_k.SPEC.__dataclass_fields__}
    spec = plugin.OpSpec(**fields | {"name": "novel"})
    with (
        plugged_in(types.SimpleNamespace(attn_dispatch_ops=plugin.hookimpl(lambda: [spec]))),
        refused("novel: only the built-in ops take DTensors", NotImplementedError),
    ):
        ad.call("novel", **named)

    class Decoder(torch.nn.Module):
        def forward(self, q):
            return ad.split_k(q, q, q)

    with refused("cannot be exported", NotImplementedError):
        torch.export.export(Decoder(), (named["q"].detach(),), strict=False)
    with refused("runs a call on DTensors between graphs", torch._dynamo.exc.Unsupported):
        torch.compile(Decoder(), backend="eager", fullgraph=True)(named["q"])


def test_entry_points_that_take_no_dtensors(worlds):
    worlds[2].run(other_entry_points)


def count_votes():
    for (split, (op, placed)), checked in itertools.product(SPLITS.items(), (True, False)):
        named = distribute(getattr(s, op)(), placed)
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as vote,
            contextlib.nullcontext() if checked else unchecked(),
        ):
            ad.call(op, **named)
        assert vote.call_count == checked * (2 if split in ("ulysses", "rows") else 1)
        with unchecked():
            s.compare(op, getattr(s, op)(), placed)
    if is_last():
        with unchecked(), pytest.raises(ad.InvalidInputError, match="`scale`"):
            ad.call(op, **named, scale="large")


def test_unchecked_calls_do_not_vote(worlds):
    worlds[2].run(count_votes)
