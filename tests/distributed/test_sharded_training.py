"""Sharded calls inside models: dropout, layouts, autocast, checkpoints and torch.compile."""

import functools
import subprocess
import sys
from unittest import mock

import pytest
import sharding as s
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from helpers import backend, by_address, kernel
from sharding import FLOYD_VALUES, R, compare, distribute
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import attn_dispatch as ad
from attn_dispatch._select import registry

SPLITS = [
    ("sliding_tile", {"q k v": 1}),
    ("sliding_chunk_2d", {"q k v": 2}),
    ("split_k", {"k v": 2}),
    ("floyd", {FLOYD_VALUES: 2}),
]


def kept_pivots(placed):
    """`[B,H,I,K]`: each query's pattern, as the bits of its output."""
    named = {n: torch.zeros_like(t) for n, t in s.floyd(3, 3, 6, 6, 48).items()}
    named["v_ij"] += 2.0 ** torch.arange(48, dtype=torch.float64)[:, None]
    out = ad.floyd(**distribute(named, placed), dropout_p=0.5)
    return (out.full_tensor()[..., 0] * 24).round().long()


def dropout_patterns(*splits):
    for axes in splits:
        torch.manual_seed(1)
        first, second = (kept_pivots({FLOYD_VALUES: axes}) for _ in range(2))
        assert torch.cat([first, second]).unique().numel() == 2 * first.numel()
        assert 0.47 < ((first[..., None] >> torch.arange(48)) & 1).double().mean() < 0.53
        torch.manual_seed(1)
        assert torch.equal(kept_pivots({FLOYD_VALUES: axes}), first)

        torch.manual_seed(dist.get_rank())
        own = kept_pivots({FLOYD_VALUES: axes})
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, own)
        assert all(torch.equal(own, other) for other in everyones)


def test_dropout_differs_between_shards_and_not_between_replicas(world):
    world.run(dropout_patterns, 0, 1, 2, R)


def test_dropout_on_a_two_dimensional_mesh(square):
    square.run(dropout_patterns, (0, 2), (1, 1), (R, 2), (0, R))


def dropout_gradients():
    def attend(*tensors):
        torch.manual_seed(2)
        replicas = (DTensor.from_local(tensor, s.mesh_of()) for tensor in tensors)
        *pairs, bias = (tensor.redistribute(placements=[Shard(2)]) for tensor in replicas)
        return ad.floyd(*pairs, bias=bias, dropout_p=0.4).full_tensor()

    tensors = [*s.floyd().values(), s.values(2, 1, 5, 1, 4)]
    # DTensor's own `redistribute` takes no undefined gradient.
    assert torch.autograd.gradcheck(attend, tensors, fast_mode=True, check_undefined_grad=False)


def test_backward_drops_what_the_forward_dropped(world):
    world.run(dropout_gradients)


def replicated_gradients():
    named = s.sliding_chunk_2d()
    [expected] = torch.autograd.grad(ad.sliding_chunk_2d(**named).sum(), named["rel_bias"])
    sharded = distribute(named, {"q k v": 0, "global_bias": R})
    ad.sliding_chunk_2d(**sharded).sum().backward()
    torch.testing.assert_close(named["rel_bias"].grad, expected)
    assert sharded["global_bias"].grad.placements == (Partial(),)

    halves = DTensor.from_local(named["rel_bias"] / dist.get_world_size(), s.mesh_of(), [Partial()])
    out = ad.sliding_chunk_2d(**sharded | {"rel_bias": halves})
    torch.testing.assert_close(out.full_tensor(), ad.sliding_chunk_2d(**named))


def test_gradients_of_replicated_arguments(world):
    world.run(replicated_gradients)


def projected(axis):
    """Tokens come and go as `[B,S,H*D]`, as they do in a model."""
    ranks, options = dist.get_world_size(), {"grid": (2, 3), "window": 1}

    def block(x):
        q = x.unflatten(2, (ranks, -1)).transpose(1, 2)
        return ad.sliding_chunk_2d(q, q, q, **options).transpose(1, 2).view(x.shape)

    x = s.values(ranks, 6, ranks * 4)
    sharded, weights = s.shard(x, axis), torch.randn_like(x)
    expected, out = block(x), block(sharded)
    torch.testing.assert_close(out.full_tensor(), expected)
    (expected * weights).sum().backward()
    (out.redistribute(placements=[Replicate()]).to_local() * weights).sum().backward()
    torch.testing.assert_close(sharded.grad.full_tensor(), x.grad)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_output_keeps_the_memory_order_of_q(world, axis):
    world.run(projected, axis)


def under_autocast():
    for op, placed in (("sliding_tile", {"q k v": 2}), *SPLITS[2:]):
        named = getattr(s, op)(dtype=torch.float32)
        named["q"] = named["q"].detach().bfloat16().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            out = ad.call(op, **distribute(named, placed))
            expected = ad.call(op, **named)
        torch.testing.assert_close(out.full_tensor(), expected, atol=2**-6, rtol=2**-6)
        with pytest.raises(ad.InvalidInputError, match="autocast"):
            ad.call(op, **distribute(named, placed))


def test_autocast(world):
    world.run(under_autocast)


def checkpointed():
    run = functools.partial(checkpoint, ad.call, use_reentrant=False)
    for op, placed in SPLITS:
        compare(op, getattr(s, op)(), placed, run=run)
    compare("sliding_tile", s.sliding_tile(heads=1, kv_heads=1), {"q k v": 2}, run=run)
    compare("split_k", s.qkv(2, 2, 2, 3, 1), {"k v": 2}, run=run)


def test_activation_checkpoints(world):
    world.run(checkpointed)


def compiled():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=record)
    def run(op, q, **named):
        out, lse = ad.call(op, q=q.neg().neg(), **named)
        return out.neg().neg(), lse

    op, placed = SPLITS[1]
    compare(op, getattr(s, op)(), placed, run=run)
    targets = {str(node.target) for graph in graphs for node in graph.graph.nodes}
    assert any("neg" in target for target in targets)
    assert not any("attn_dispatch" in target for target in targets)


def test_compiled_model_runs_the_call_between_graphs(worlds):
    worlds[2].run(compiled)


def on_another_device():
    """Meta tensors have no values to read, and do not mix with tensors made on the host."""
    calls = [(op, getattr(s, op)(), placed) for op, placed in SPLITS]
    calls += [
        ("split_k", s.paged(), {"k v": 0}),
        ("floyd", s.floyd() | {"dropout_p": 0.5}, {"q": 2}),
    ]
    for op, named, placed in calls:
        moved = {n: v.to("meta") for n, v in named.items() if isinstance(v, torch.Tensor)}
        sharded = distribute(named | moved, placed)
        out = ad.call(op, **sharded)
        [grad] = torch.autograd.grad(out, sharded["q"], out.detach())
        assert out.is_meta and grad.is_meta
        assert out.shape == grad.shape == named["q"].shape


def test_nothing_is_read_from_or_left_on_the_host(worlds):
    worlds[2].run(on_another_device)


def second_derivative():
    named = distribute(s.floyd(), {FLOYD_VALUES: 2})
    [grad] = torch.autograd.grad(ad.floyd(**named).to_local().sum(), named["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        grad.to_local().sum().backward()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="DTensor detaches its gradients")
def test_second_derivatives_are_refused(worlds):
    worlds[2].run(second_derivative)


def test_importing_the_package_leaves_this_one_out():
    program = "import sys, attn_dispatch; sys.exit('attn_dispatch.distributed' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def edited(op, placed, victim):
    """The edit raises, or leaves the gradients as they were. Returns whether it raised."""
    named = getattr(s, op)()
    first = named["q"]
    [wanted] = torch.autograd.grad(ad.call(op, **named).sum(), first)
    sharded = distribute(named, placed)
    leaf = sharded["q"]
    sharded = {n: v.clone() if isinstance(v, DTensor) else v for n, v in sharded.items()}
    out = ad.call(op, **sharded)
    if victim == "out":
        out += 3
    else:
        with torch.no_grad():
            sharded[victim].mul_(2)
    del sharded
    try:
        [grad] = torch.autograd.grad(out.sum(), leaf)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return True
    torch.testing.assert_close(s.whole(grad), wanted)
    return False


def edits_in_place():
    for victim in ("out", "q", "v"):
        assert edited("sliding_tile", {"q k v": 1}, victim)
        assert edited("block_sparse", {"q k v": 0}, victim)
        assert not edited("sliding_chunk_2d", {"q k v": 2}, victim)  # The all-to-all made copies.
        assert edited("split_k", {"k v": 2, "q": R}, victim) == (victim != "out")
    assert edited("sliding_chunk_2d", {"q k v": 2, "rel_bias": R}, "rel_bias")
    for victim in ("out", "q", "k_jk"):
        assert edited("floyd", {FLOYD_VALUES: 2}, victim)


def test_an_edit_in_place_before_the_backward_is_never_silently_wrong(world):
    world.run(edits_in_place)


def edit_under_a_checkpoint():
    def block(q):
        out = ad.split_k(q, q, q)
        out += q
        return out

    x = s.values(2, 6, 5, 4)
    grads = [
        s.whole(torch.autograd.grad(checkpoint(block, q, use_reentrant=False).sum(), q)[0])
        for q in (x, s.shard(x, 1))
    ]
    torch.testing.assert_close(*grads)


def test_an_edit_that_plain_tensors_allow_is_allowed(world):
    world.run(edit_under_a_checkpoint)


def lazy_and_sharded_gradients():
    q = s.values(2, 6, 5, 4)
    out, upstream = ad.split_k(q, q, q), torch.ones_like(q)
    wanted = torch.autograd.grad(out, q, upstream * dist.get_world_size(), retain_graph=True)
    pending = funcol.all_reduce(upstream, "sum", s.mesh_of())
    with backend("by_address", kernel("split_k", "backward", run=by_address("split_k"))):
        torch.testing.assert_close(torch.autograd.grad(ad.split_k(q, q, q), q, pending), wanted)
    with pytest.raises(ad.InvalidInputError, match="gradient is a DTensor"):
        torch.autograd.grad(out, q, s.shard(upstream, 1))


def test_gradients_from_tensor_parallelism(world):
    world.run(lazy_and_sharded_gradients)


def undeclared_trait():
    spec = registry.op_spec("split_k")
    narrow = mock.patch.dict(spec.traits, narrow=lambda args: args.q.shape[2] == 2)
    with narrow, pytest.raises(NotImplementedError, match="DTensors does not support `narrow`"):
        ad.split_k(**distribute(s.split_k(queries=2), {"k v": 2}))


def test_a_sharded_call_declines_what_it_has_not_declared(world):
    world.run(undeclared_trait)


def edits_of_gathered_and_cast_tensors():
    # Over one rank, gathering `q` hands back its own memory.
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1))
    q, k = (
        distribute_tensor(s.values(6, 2, 5, 4), mesh, [Shard(0), Shard(axis)]).clone()
        for axis in (1, 2)
    )
    out = ad.split_k(q, k, k)
    q.detach().mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()

    leaf = s.shard(s.values(2, 6, 5, 4, dtype=torch.float32), 1)
    grads = []
    for factor in (1, 3):
        q = leaf.clone()
        with torch.autocast("cpu"):
            out = ad.split_k(q, q, q)
        q.detach().mul_(factor)
        grads.append(s.whole(torch.autograd.grad(out.sum(), leaf)[0]))
    torch.testing.assert_close(*grads)


def test_an_edit_raises_just_when_it_reaches_what_was_saved(world):
    world.run(edits_of_gathered_and_cast_tensors)
