import inspect
import sys

import pytest
import torch
from helpers import OPS, backend, kernel, sample

import attn_dispatch as ad

z = torch.zeros


def ints(*values):
    return torch.tensor(values)


BAD = [
    ("floyd", {"q": z(2, 5, 7, 64)}, r"`q` has shape \[2, 5, 7, 64\]; expected \[B,H,I,K,D\]"),
    ("floyd", {"v_ij": z(1, 2, 19, 7, 64)}, r"`v_ij`.*\[1, 2, 5, 19, 64\].*order is"),
    ("floyd", {"v_jk": None}, "`v_jk` is of type NoneType; expected a tensor"),
    ("floyd", {"q": None}, "`q` is of type NoneType"),
    (
        "floyd",
        {"k_jk": z(1, 2, 19, 7, 64).half()},
        "`k_jk` has dtype torch.float16; expected torch.float32",
    ),
    ("floyd", {"q": z(1, 2, 5, 7, 64).long()}, "`q` has dtype torch.int64"),
    ("floyd", {"q": z(1, 2, 5, 7, 64).to_sparse()}, "`q` is sparse"),
    ("floyd", {"mask": z(19)}, "`mask` has dtype torch.float32.*True = attend"),
    ("floyd", {"mask": z(7).bool()}, r"`mask` has shape \[7\].*broadcasts"),
    ("floyd", {"mask": z(19, device="meta").bool()}, "`mask` is on meta; expected cpu"),
    ("floyd", {"bias": z(1, 1, 1, 1, 1, 19)}, "`bias` has shape"),
    ("floyd", {"bias": z(19).bool()}, "`bias` has dtype torch.bool"),
    ("floyd", {"softcap": 0}, "`softcap` is 0.0; expected a positive"),
    ("floyd", {"dropout_p": 1}, "`dropout_p` is 1.0"),
    ("floyd", {"dropout_p": None}, "`dropout_p` is None"),
    ("floyd", {"scale": float("nan")}, "`scale` is nan"),
    ("floyd", {"scale": z(())}, "`scale` is a tensor"),
    ("floyd", {"return_lse": 1}, "`return_lse` is 1; expected True or False"),
    ("floyd", {"return_lse": True, "return_stats": True}, "`return_stats` came with `return_lse`"),
    ("floyd", {"atten_mask": None}, "`mask` with True = attend.*~atten_mask"),
    ("floyd", {"attn_mask": None}, "`mask` with True = attend"),
    ("floyd", {"scale_value": 1.0}, "Here it is `scale`"),
    ("floyd", {"seed": z(1).long()}, "unknown option `seed`"),
    ("floyd", {"softcapp": 1.0}, "Did you mean 'softcap'"),
    ("floyd", {"backend": "tritn"}, "unknown backend 'tritn'.*Did you mean 'triton'"),
    ("floyd", {"backend": []}, "unknown backend ''"),
    ("floyd", {"backend": 3}, "`backend` is 3"),
    ("block_sparse", {"block_mask": z(2, 3, 4).bool()}, r"`block_mask`.*\[1 or 1, 2 or 1, 3, 3\]"),
    ("block_sparse", {"block_mask": z(3, 3).bool()}, "`block_mask` has shape"),
    ("block_sparse", {"block_size": 0}, "`block_size` is 0"),
    ("block_sparse", {"block_size": 64.0}, "`block_size` is 64.0"),
    ("block_sparse", {"kv_block_sizes": ints(1, 2)}, r"`kv_block_sizes` has shape \[2\]"),
    ("block_sparse", {"kv_block_sizes": ints(1, 65, 3)}, "`kv_block_sizes` holds 65"),
    ("block_sparse", {"kv_block_sizes": [1, -1, 3]}, "`kv_block_sizes` holds -1"),
    ("block_sparse", {"kv_block_sizes": z(3)}, "`kv_block_sizes` has dtype torch.float32"),
    ("block_sparse", {"kv_block_sizes": [1, 2.5, 3]}, "rectangular list of ints"),
    ("block_sparse", {"k": z(1, 3, 192, 64), "v": z(1, 3, 192, 64)}, "`k` has 3 heads"),
    ("block_sparse", {"v": z(1, 2, 192, 32)}, "`v` has shape"),
    ("block_sparse", {"return_stats": True}, "unknown option `return_stats`"),
    ("block_sparse", {"attn_mask": None}, "no token `mask`.*True = attend"),
    ("sliding_tile", {"window": [(1, 1, 1)] * 3}, "`window` has 3 triples.*2 heads"),
    ("sliding_tile", {"window": (1, 1, 2)}, "2 is even"),
    ("sliding_tile", {"window": ints(1, 1, 1)}, r"`window` is a tensor.*tolist"),
    ("sliding_tile", {"window": (1, 0, 1)}, "3 positive integers"),
    ("sliding_tile", {"tile": (4, 4, 5)}, "divides `canvas`.*raster"),
    ("sliding_tile", {"canvas": (4, 4, 20)}, "`q` has 256 tokens; expected at least the 320"),
    ("sliding_tile", {"order": "row"}, "`order` is 'row'; expected 'tile' or 'raster'"),
    ("sliding_tile", {"text_len": 1}, "`text_len` holds 1; expected values from 0 to 0"),
    ("sliding_tile", {"text_len": 1, "text_first": True}, "0 to 0, the tokens before the video"),
    ("sliding_tile", {"text_first": 226}, "`text_first` is 226; expected True or False"),
    ("sliding_tile", {"text_len": ints(0, 0)}, "`text_len` has shape"),
    ("sliding_tile", {"k": z(1, 2, 255, 64), "v": z(1, 2, 255, 64)}, "`k` has 255 tokens"),
    ("sliding_chunk_2d", {"num_global": 1}, r"`q` has 56 tokens.*1 \+ 4 \* 14"),
    ("sliding_chunk_2d", {"mode": "cyclic"}, "3 or more whole chunks"),
    ("sliding_chunk_2d", {"neighbor": (0, -2)}, r"`neighbor` is \(0, -2\).*-1, 0 or 1"),
    ("sliding_chunk_2d", {"neighbor": 3}, r"`neighbor` has shape \[\].*dx, dy"),
    ("sliding_chunk_2d", {"neighbor": (0.0, 1)}, "`neighbor`.*ints"),
    ("sliding_chunk_2d", {"neighbor": (0, 1), "mode": "exact"}, "`neighbor`.*no chunks"),
    ("sliding_chunk_2d", {"rel_bias": z(2, 7, 7)}, r"\[2, 15, 15\]"),
    ("sliding_chunk_2d", {"global_bias": z(2, 1)}, r"`global_bias`.*\[2, 0\]"),
    ("split_k", {"kv_lens": ints(1)}, r"`kv_lens` has shape \[1\]; expected \[B\] = \[2\]"),
    ("split_k", {"kv_lens": ints(1, 151)}, "`kv_lens` holds 151"),
    ("split_k", {"kv_lens": ints(5, 9), "kv_starts": ints(0, 10)}, "`kv_starts` is 10 in row 1"),
    (
        "split_k",
        {"page_table": ints([0], [2])},
        "`page_table` holds 2; expected values from 0 to 1",
    ),
    ("split_k", {"page_table": ints(0, 1)}, "`page_table` has shape"),
    ("split_k", {"num_splits": 0}, "`num_splits` is 0"),
    ("split_k", {"causal": None}, "`causal` is None"),
]


@pytest.mark.parametrize(("op", "changes", "message"), BAD, ids=[row[2][:30] for row in BAD])
def test_bad_argument_is_named_before_any_kernel_runs(op, changes, message):
    log = []
    with backend("spy", kernel(op, log=log)), pytest.raises(ad.InvalidInputError, match=message):
        ad.call(op, **(sample(op) | changes))
    assert log == []


def test_unknown_op():
    with pytest.raises(ad.InvalidInputError, match=r"unknown op 'floid'.*Did you mean 'floyd'"):
        ad.call("floid")
    with pytest.raises(ad.InvalidInputError, match="unknown op of type Tensor"):
        ad.call(z(1))


def test_order_has_no_default():
    call = sample("sliding_tile")
    del call["order"]
    with pytest.raises(ad.InvalidInputError, match="`order` must be given"):
        ad.call("sliding_tile", **call)


def test_options_are_keyword_only_and_tensors_come_once():
    q, k, v = sample("split_k").values()
    with pytest.raises(ad.InvalidInputError, match="Pass options by name"):
        ad.call("split_k", q, k, v, ints(1, 2))
    with pytest.raises(ad.InvalidInputError, match="`k` was given by position and by name"):
        ad.call("split_k", q, k, v, k=k)


def test_values_are_checked_on_every_call_not_only_the_first():
    call = sample("split_k")
    ad.split_k(**call, kv_lens=ints(1, 150))
    with pytest.raises(ad.InvalidInputError, match="holds 151"):
        ad.split_k(**call, kv_lens=ints(1, 151))


def test_an_equal_value_of_another_type_does_not_hit_the_cache():
    call = sample("sliding_tile")
    ad.call("sliding_tile", **call)
    with pytest.raises(ad.InvalidInputError, match="`tile`"):
        ad.call("sliding_tile", **(call | {"tile": (4.0, 4, 4)}))


@pytest.mark.parametrize("op", OPS)
def test_typed_function_has_the_signature_of_its_op(op):
    spec = ad._select.registry.op_spec(op)
    typed = inspect.signature(getattr(ad, op)).parameters
    assert list(typed) == [*spec.parameters, *spec.result_flags, "backend"]
    for name, parameter in spec.parameters.items():
        assert (typed[name].kind, typed[name].default) == (parameter.kind, parameter.default)
    call = sample(op)
    assert torch.equal(getattr(ad, op)(**call, scale=0.3), ad.call(op, **call, scale=0.3))


def test_error_classes():
    assert issubclass(ad.InvalidInputError, ValueError)
    assert issubclass(ad.NoBackendError, RuntimeError)


@pytest.mark.parametrize("op", OPS)
def test_typed_function_forwards_every_argument(op, monkeypatch):
    typed, received = getattr(ad, op), []
    monkeypatch.setitem(typed.__globals__, "call", lambda *a, **k: received.append((a, k)))
    given = {name: object() for name in inspect.signature(typed).parameters}
    typed(**given)
    [((name, *positional), keywords)] = received
    spec = ad._select.registry.op_spec(op)
    assert name == op
    assert dict(zip(spec.positional, positional, strict=False)) | keywords == given


@pytest.mark.parametrize("huge", [2**31, sys.maxsize, pytest.param(10**30, id="eager_only")])
def test_a_huge_reach_means_everything(huge):
    q, k, v = torch.randn(3, 1, 2, 24, 8)
    video = {"canvas": (2, 3, 4), "order": "raster"}
    outs = [
        ad.sliding_chunk_2d(q, k, v, grid=(4, 6), window=huge),
        ad.sliding_chunk_2d(q, k, v, grid=(4, 6), window=huge, mode="exact"),
        ad.sliding_tile(q, k, v, tile=(1, 1, 2), window=(huge,) * 3, **video),
        ad.sliding_tile(q, k, v, tile=(huge,) * 3, window=(1, 1, 1), **video),
        ad.block_sparse(q, k, v, torch.ones(1, 1, 1, dtype=torch.bool), block_size=huge),
        ad.split_k(q, k, v, causal=False, num_splits=huge),
    ]
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(outs, [wanted] * len(outs))


@pytest.mark.parametrize("huge", [2**31, 2**63, 10**30])
@pytest.mark.parametrize(
    ("op", "name", "form"),
    [
        ("sliding_chunk_2d", "num_global", lambda n: n),
        ("sliding_chunk_2d", "grid", lambda n: (n, 1)),
        ("sliding_tile", "canvas", lambda n: (1, n, 1)),
        ("sliding_tile", "text_len", lambda n: n),
        ("split_k", "kv_lens", lambda n: [1, n]),
    ],
)
def test_any_other_huge_number_is_refused(op, name, form, huge):
    with pytest.raises(ad.InvalidInputError, match=f"`{name}`"):
        ad.call(op, **sample(op) | {name: form(huge)})


def test_an_integer_too_large_for_a_float_is_refused():
    with pytest.raises(ad.InvalidInputError, match="`scale`"):
        ad.floyd(**sample("floyd"), scale=10**400)
