"""floyd's lengths and split_k's options keep their meaning under every split."""

import itertools
import math

import pytest
import sharding as s
import torch
from helpers import LargestTensor
from sharding import FLOYD_VALUES, R, compare

import attn_dispatch as ad
from attn_dispatch.testing.cases.floyd import with_lengths

FP8 = torch.float8_e4m3fn


def padded(lengths, sizes=(5, 7, 4), **terms):
    named = s.floyd(len(lengths), 3, *sizes) | terms
    with torch.no_grad():
        return with_lengths(named, torch.tensor(lengths))


def floyd_lengths(placed):
    for sizes, lengths in (((5, 7, 4), [3, 7, 0, 5]), ((7, 2, 3), [6, 1]), ((2, 2, 7), [6])):
        compare("floyd", padded(lengths, sizes), placed)
    for shape in ((2, 3, 5, 7, 4), (3, 5, 1, 4), (7, 4), (2, 1, 1, 1, 1)):
        compare("floyd", padded([3, 2], bias=s.values(*shape), mask=s.flags(7, 4)), placed)
    compare("floyd", padded([3, 6]) | {"lengths": [3, 6]}, placed, flag="return_stats")
    compare("floyd", padded([3, 6]), placed | {"lengths": 0})

    named = s.distribute(padded([3, 6]), placed)
    out = ad.floyd(**(named | {"lengths": [3, 6]}), dropout_p=0.2).full_tensor()
    assert out.isfinite().all() and not out[0, :, 3:].any() and not out[0, :, :, 3:].any()
    with pytest.raises(
        ad.InvalidInputError, match="`lengths` holds 8; expected values from 0 to 7"
    ):
        ad.floyd(**named | {"lengths": [3, 8]})


@pytest.mark.parametrize(
    "placed",
    [{FLOYD_VALUES: 0}, {FLOYD_VALUES: 1}, {FLOYD_VALUES: 2}, {"q k_ij v_ij": 2, "k_jk v_jk": R}],
    ids=["batch", "heads", "rows-and-pivots", "rows"],
)
def test_floyd_lengths(worlds, placed):
    worlds[3].run(floyd_lengths, placed)


def one_rank_has_bad_lengths():
    named = s.distribute(padded([3, 6]), {FLOYD_VALUES: 2})
    named["lengths"] = torch.tensor([3, 9 if torch.distributed.get_rank() else 6])
    with pytest.raises(ad.InvalidInputError, match="`lengths` holds 9"):
        ad.floyd(**named)


def test_bad_lengths_leave_no_rank_waiting_for_blocks(worlds):
    worlds[2].run(one_rank_has_bad_lengths)


def decoders(case, queries):
    named = getattr(s, case)(kv_heads=2, queries=queries)
    capacity = 16 if case == "paged" else 13
    yield named | {"window": 2, "softcap": 1.5}
    yield named | {"sinks": s.values(6), "bias": s.values(capacity), "causal": False}
    everything = named | {
        "v": named["v"].detach()[..., :3].requires_grad_(),
        "window": 5,
        "softcap": 2.0,
        "sinks": s.values(6),
        "bias": s.values(4, 6, queries, capacity),
    }
    yield everything
    stored = {name: everything[name].detach().to(FP8) for name in "kv"}
    scales = {
        "k_scale": torch.tensor([0.5, 2.0]),
        "v_scale": 3.0 if queries > 1 else torch.tensor(3.0),
    }
    yield everything | stored | scales | {"bias": s.values(6, queries, 1)}


def decoding(case, placed):
    for queries in (1, 4):
        for named in decoders(case, queries):
            compare("split_k", named, placed)


@pytest.mark.parametrize(
    ("case", "placed"),
    [
        ("split_k", {"k v": 2}),
        ("paged", {"k v": 0}),
        ("paged", {"k v": 2}),
        ("split_k", {"q k v": 0}),
        ("paged", {"q": 1, "k v": R}),
    ],
    ids=["keys", "pages", "slots", "batch", "cut-groups"],
)
def test_decoding_options(worlds, case, placed):
    worlds[3].run(decoding, case, placed)


def sharded_terms():
    *_, named = decoders("split_k", 4)
    compare("split_k", named, {"q k v": 1, "bias sinks k_scale": 0})
    compare("split_k", named | {"bias": s.values(4, 1, 1, 13)}, {"k v": 2, "bias": 3, "sinks": 0})


def test_decoding_options_that_are_sharded_themselves(worlds):
    worlds[2].run(sharded_terms)


def expanded_biases():
    graphs = s.floyd(2, 3, 16, 16, 32) | {"lengths": [9, 32]}
    pages = s.qkv(4, 16, 1, 2, 16) | {"page_table": torch.randint(4, (4, 64))}
    for op, named, placed, scores in (
        ("floyd", graphs, {FLOYD_VALUES: 2}, (2, 3, 16, 16, 32)),
        ("split_k", pages, {"k v": 2}, (4, 16, 2, 1024)),
    ):
        named["bias"] = torch.randn(scores[-1], dtype=torch.float64).expand(scores)
        compare(op, named, placed)
        with torch.no_grad(), LargestTensor() as largest:
            ad.call(op, **s.distribute(named, placed))
        assert largest.elements < math.prod(scores) // 2


def test_an_expanded_bias_is_not_written_out(worlds):
    worlds[2].run(expanded_biases)


def every_window():
    starts, lens = torch.triu_indices(8, 8)
    for queries, window in itertools.product((1, 2, 5), (1, 3, 2**40)):
        named = s.qkv(len(lens), 2, 1, queries, 7) | {"kv_starts": starts, "kv_lens": lens}
        terms = {"window": window, "bias": s.values(2, queries, 7), "sinks": s.values(2)}
        compare("split_k", named | terms, {"k v": 2})
    for keys in (0, 1):
        terms = {"window": 1, "bias": s.values(keys), "sinks": s.values(2)}
        compare("split_k", s.qkv(2, 2, 2, 3, keys) | terms, {"k v": 2})


def test_every_window_of_a_short_cache(worlds):
    worlds[3].run(every_window)


def on_a_square():
    *_, named, _ = decoders("paged", 4)
    for axes in ((0, 2), (2, 2), (1, 0), (R, 2)):
        compare("split_k", named, {"k v": axes})
    compare("floyd", padded([3, 6, 5]), {FLOYD_VALUES: (0, 2)})


def test_two_dimensional_mesh(square):
    square.run(on_a_square)
