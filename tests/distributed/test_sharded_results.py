"""Every way to split a call gives the results and gradients of one process."""

import itertools

import pytest
import sharding as s
import torch
from helpers import backend, kernel
from sharding import FLOYD_VALUES, R, compare

import attn_dispatch as ad

TILED = ["block_sparse", "sliding_tile", "sliding_chunk_2d"]
CASES = [*TILED, "split_k", "paged"]
# The axis of each other argument that follows the batch, and the one that follows the heads.
FOLLOWERS = {
    "block_sparse": ({"block_mask kv_block_sizes": 0}, {"block_mask": 1}),
    "sliding_tile": ({"text_len": 0}, {}),
    "sliding_chunk_2d": ({"rel_bias global_bias": R}, {"rel_bias global_bias": 0}),
    "split_k": ({"kv_lens kv_starts": 0}, {"kv_lens": R}),
    "paged": ({"kv_lens kv_starts page_table": 0, "k v": R}, {"page_table": R}),
}


def build(case, **sizes):
    return "split_k" if case == "paged" else case, getattr(s, case)(**sizes)


def by_batch(case):
    for batch in (4, 1):  # Both leave a rank of three empty.
        op, named = build(case, batch=batch, kv_heads=2)
        compare(op, named, {"q k v": 0} | FOLLOWERS[case][0], output=0)
        compare(op, named, {"q": 0}, output=0)


@pytest.mark.parametrize("case", CASES)
def test_batch(world, case):
    world.run(by_batch, case)


def by_head(case):
    for heads in (5, 1):
        op, named = build(case, heads=heads, kv_heads=heads)
        compare(op, named, {"q k v": 1} | FOLLOWERS[case][1], output=1)
        compare(op, named, {"k v": 1}, output=1)


@pytest.mark.parametrize("case", CASES)
def test_heads(world, case):
    world.run(by_head, case)


def by_grouped_head(case):
    ranks = torch.distributed.get_world_size()
    compare(*build(case, heads=2 * ranks, kv_heads=ranks), {"q k v": 1}, output=1)
    for kv_heads in (1, 2, 3):
        op, named = build(case, kv_heads=kv_heads)
        compare(op, named, {"q": 1, "k v": R}, output=1)
        if case in TILED:
            compare(op, named, {"q k v": 1}, output=1)


@pytest.mark.parametrize("case", CASES)
def test_grouped_heads(world, case):
    world.run(by_grouped_head, case)


def ragged_groups():
    """The middle rank of three has the end of a group, a whole one, and the start of a third."""
    compare("block_sparse", s.block_sparse(1, 15, 5), {"q": 1, "k v": R})
    compare("block_sparse", s.block_sparse(1, 15, 5), {"q k v": 2})
    compare("block_sparse", s.block_sparse(1, 21, 7), {"q k v": 2})


def test_groups_cut_at_both_ends(worlds):
    worlds[3].run(ragged_groups)


def by_token(case):
    for heads, kv_heads in ((6, 6), (5, 5), (6, 3), (4, 1), (1, 1)):
        compare(*build(case, batch=2, heads=heads, kv_heads=kv_heads), {"q k v": 2}, output=2)
    op, named = build(case, kv_heads=2)
    compare(op, named, {"q k v": 2} | FOLLOWERS[case][1], output=2)
    compare(op, named, {"q": 2, "k v": R}, output=2)
    compare(op, named, {"k v": 2}, output=2)


@pytest.mark.parametrize("case", TILED)
def test_ulysses(world, case):
    world.run(by_token, case)


def few_tokens():
    for queries, keys in ((1, 2), (4, 1), (0, 2), (2, 0)):
        mask = torch.ones(1, min(queries, 1), min(keys, 1), dtype=torch.bool)
        compare("block_sparse", s.qkv(2, 3, 3, queries, keys) | {"block_mask": mask}, {"q k v": 2})


def test_ulysses_with_empty_shards(world):
    world.run(few_tokens)


def side_arguments():
    named = s.block_sparse()
    for mask in (s.flags(6, 3, 4), s.flags(1, 3, 4), s.flags(4, 1, 3, 4)):
        shared = named | {"block_mask": mask, "kv_block_sizes": [4, 1, 0, 3]}
        for axis in (0, 1, 2):
            compare("block_sparse", shared, {"q k v": axis, "block_mask": 0})
    compare("block_sparse", named, {"q k v": 2, "block_mask": 2, "kv_block_sizes": 1})
    compare("sliding_chunk_2d", s.sliding_chunk_2d(), {"q k v": 0, "rel_bias": 1})
    compare("sliding_chunk_2d", s.sliding_chunk_2d(), {"rel_bias": 0}, output=R)
    for neighbor, axis in (((1, -1), 1), (torch.tensor([0, 1]), 2)):
        compare("sliding_chunk_2d", s.sliding_chunk_2d() | {"neighbor": neighbor}, {"q k v": axis})
    for text_len, axis in itertools.product((3, [3], [1, 5, 0, 2], None), (0, 2)):
        named = s.sliding_tile() | {"text_len": text_len, "window": (1, 3, 1)}
        compare("sliding_tile", named, {"q k v": axis})
    for axis in (0, 1, 2):
        compare("sliding_tile", s.sliding_tile() | {"text_first": True}, {"q k v": axis})
    for op in ("sliding_tile", "block_sparse"):
        compare(op, getattr(s, op)() | {"allow_8bit": True}, {"q k v": 2})
    named = s.paged()
    named |= {name: named[name].tolist() for name in ("kv_lens", "kv_starts", "page_table")}
    compare("split_k", named, {"q": 0})
    compare("split_k", named, {"k v": 0})


def permission():
    for op, axis in itertools.product(("sliding_tile", "block_sparse"), (0, 1, 2)):
        named, log = s.distribute(getattr(s, op)(), {"q k v": axis}), []
        with backend("narrow", kernel(op, log=log, permission="allow_8bit")):
            ad.call(op, **named, allow_8bit=True)
            with torch.no_grad():
                ad.call(op, **named)
                assert log == []
                out = ad.call(op, **named, allow_8bit=True)
        assert bool(log) == bool(out.to_local().numel())


def test_a_permission_reaches_each_ranks_kernel_only_without_gradients(world):
    world.run(permission)


def test_broadcast_misplaced_and_literal_arguments(world):
    world.run(side_arguments)


def by_cache(case, axis):
    for queries, causal in ((1, True), (3, True), (3, False), (7, True), (15, True)):
        op, named = build(case, kv_heads=2, queries=queries)
        compare(op, named | {"causal": causal}, {"k v": axis, "q": R}, output=R)
    op, named = build(case)
    compare(op, named, {"k v": axis, "q": 1, "kv_lens": 0}, output=R)
    compare(op, named | {"num_splits": 2, "scale": -0.3}, {"k": axis}, output=R)
    assert isinstance(ad.call(op, **s.distribute(named, {"k v": axis})), torch.Tensor)


@pytest.mark.parametrize(("case", "axis"), [("split_k", 2), ("paged", 0), ("paged", 2)])
def test_sharded_cache(world, case, axis):
    world.run(by_cache, case, axis)


def every_key_range():
    starts, lens = torch.triu_indices(8, 8)
    for queries in (1, 2, 4):
        named = s.qkv(len(lens), 2, 1, queries, 7) | {"kv_starts": starts, "kv_lens": lens}
        compare("split_k", named, {"k v": 2})
        pool = s.qkv(5, 2, 1, queries, 2)
        named |= {"k": pool["k"], "v": pool["v"], "page_table": torch.randint(5, (len(lens), 4))}
        compare("split_k", named, {"k v": 0})
        compare("split_k", named, {"k v": 2})


def test_every_key_range_of_a_short_cache(world):
    world.run(every_key_range)


def small_caches():
    for batch, queries, keys in ((2, 2, 1), (2, 2, 0), (2, 0, 4), (0, 2, 4), (2, 3, 4)):
        compare("split_k", s.qkv(batch, 2, 2, queries, keys), {"k v": 2})
    one_page = {"q": s.values(2, 2, 3, 4), "page_table": torch.zeros(2, 2, dtype=torch.int16)}
    compare("split_k", s.qkv(1, 2, 2, 3, 4) | one_page, {"k v": 0})


def test_sharded_cache_with_empty_shards(world):
    world.run(small_caches)


def floyd_split(placed, output):
    for sizes in ((2, 3, 5, 7, 4), (1, 1, 1, 1, 1), (4, 2, 4, 2, 7), (2, 2, 3, 3, 0)):
        batch, heads, rows, columns, pivots = sizes
        named = s.floyd(*sizes)
        full = {"mask": s.flags(*sizes), "bias": s.values(*sizes), "softcap": 2.0}
        compare("floyd", named | full, placed | {"mask bias": output}, output)
        for shape in ((batch, 1, rows, 1, pivots), (heads, 1, columns, pivots), (pivots,)):
            terms = {"mask": s.flags(*shape), "bias": s.values(*shape)}
            compare("floyd", named | terms, placed, output)
    compare("floyd", s.floyd(), placed, output, flag="return_stats")
    adjacency = {"mask": s.flags(7, 4), "bias": s.values(2, 1, 1, 7, 4)}
    compare("floyd", s.floyd() | adjacency, placed | {"mask": 0, "bias": 3}, output)


@pytest.mark.parametrize(
    ("placed", "output"),
    [
        ({FLOYD_VALUES: 0}, 0),
        ({FLOYD_VALUES: 1}, 1),
        ({FLOYD_VALUES: 2}, 2),
        ({"q k_ij v_ij": 2, "k_jk v_jk": R}, 2),
        ({"q v_ij v_jk": 2}, 2),
    ],
    ids=["batch", "heads", "rows-and-pivots", "rows", "mixed"],
)
def test_floyd(world, placed, output):
    world.run(floyd_split, placed, output)


def floyd_partly_frozen():
    for learned in ("q", "k_jk", "v_ij", "bias"):
        named = s.floyd() | {"bias": s.values(7, 4)}
        named = {name: t.requires_grad_(name == learned) for name, t in named.items()}
        compare("floyd", named, {FLOYD_VALUES: 2})


def test_floyd_with_one_gradient(world):
    world.run(floyd_partly_frozen)


def on_a_square(case):
    op, named = build(case, batch=3, kv_heads=2)
    for axes in itertools.product((R, 0, 1, 2), repeat=2):
        if case in TILED and axes != (2, 2):
            compare(op, named, {"q k v": axes}, output=axes)
        elif case not in TILED and axes != (1, 1):
            compare(op, named, {"k v": axes})
    compare(op, named, {"q": (1, 1), "k v": (1, R)}, output=(1, 1))
    if case == "sliding_chunk_2d":
        compare(op, named, {"q k v": (1, 2), "rel_bias": (0, R), "global_bias": (0, 0)})
        compare(op, named, {"q k v": (1, 1), "rel_bias": (R, 0), "global_bias": (0, R)})


@pytest.mark.parametrize("case", CASES)
def test_two_dimensional_mesh(square, case):
    square.run(on_a_square, case)


def floyd_on_a_square():
    named = s.floyd() | {"bias": s.values(3, 5, 1, 4)}
    for axes in itertools.product((R, 0, 1, 2), repeat=2):
        pivots = (2, R) if axes == (2, 2) else axes
        compare("floyd", named, {"q k_ij v_ij": axes, "k_jk v_jk": pivots}, output=axes)


def test_floyd_on_a_two_dimensional_mesh(square):
    square.run(floyd_on_a_square)


def in_bfloat16():
    half = {"dtype": torch.bfloat16}
    # Sums over ranks or blocks round each part once more; the values are of order 1.
    rounding = {"atol": 2**-5, "rtol": 2**-6}
    compare("sliding_tile", s.sliding_tile(**half), {"q k v": 2})
    compare("split_k", s.split_k(kv_heads=2, **half), {"k v": 2}, **rounding)
    compare("floyd", s.floyd(**half), {FLOYD_VALUES: 2}, **rounding)


def test_bfloat16(world):
    world.run(in_bfloat16)
