import sys

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch as ad
from attn_dispatch.compat.xformers import memory_efficient_attention_forward

fmha = pytest.importorskip("xformers.ops.fmha")
biases = fmha.attn_bias

CPU = torch.device("cpu")
LENGTHS, PADDING, PAGE, D = [5, 32, 17], 32, 16, 32
PADDED = [biases.BlockDiagonalPaddedKeysMask, biases.BlockDiagonalCausalWithOffsetPaddedKeysMask]
PAGED = [
    biases.PagedBlockDiagonalPaddedKeysMask,
    biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask,
]


def inputs(layout, queries, keys=3 * PADDING, batch=1, device="cpu"):
    heads = {"BMK": (), "BMHK": (3,), "BMGHK": (2, 3), "shared": (2, 3), "one head": (3,)}[layout]
    stored = (*heads[:-1], 1) if layout in ("shared", "one head") else heads
    k, v = torch.randn(2, batch, keys, *stored, D, device=device).expand(2, batch, keys, *heads, D)
    return torch.randn(batch, queries, *heads, D, device=device), k, v


def materialized(q, k, v, bias, scale=None):
    mask = bias and bias.materialize((q.shape[1], k.shape[1]), device=q.device).double()
    tensors = (tensor.movedim(1, -2).double() for tensor in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*tensors, mask, scale=scale)
    return out.movedim(-2, 1).to(q.dtype)


def check(tensors, bias, **options):
    out = memory_efficient_attention_forward(*tensors, bias, **options)
    assert_close(out, materialized(*tensors, bias, **options))


def test_signature(signature_of):
    theirs = fmha.memory_efficient_attention_forward
    assert signature_of(memory_efficient_attention_forward) == signature_of(theirs)


@pytest.mark.parametrize("layout", ["BMK", "BMHK", "BMGHK", "shared", "one head"])
@pytest.mark.parametrize("queries", [[1, 1, 1], [3, 3, 3], [2, 4, 1], [0, 2, 1]])
@pytest.mark.parametrize("kind", PADDED)
def test_padded_keys(kind, queries, layout):
    bias = kind.from_seqlens(queries, PADDING, LENGTHS, device=CPU)
    check(inputs(layout, sum(queries)), bias, scale=0.3)


@pytest.mark.parametrize("queries", [[1, 1, 1], [2, 4, 1]])
@pytest.mark.parametrize("kind", PAGED)
def test_paged_keys(kind, queries, device):
    table = torch.randperm(6, device=device).view(3, 2).int()
    bias = kind.from_seqlens(queries, LENGTHS, table, PAGE, device=torch.device(device))
    check(inputs("shared", sum(queries), device=device), bias)


def local_biases(queries):
    return [
        biases.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(
            queries, PADDING, LENGTHS, 8
        ).to(CPU),
        PADDED[0].from_seqlens(queries, PADDING, LENGTHS, device=CPU).make_local_attention(8, 2),
    ]


@pytest.mark.parametrize("which", [0, 1])
def test_local_windows_need_single_queries(which):
    check(inputs("shared", 3), local_biases([1, 1, 1])[which])
    with pytest.raises(ad.InvalidInputError, match="is local"):
        memory_efficient_attention_forward(*inputs("shared", 6), local_biases([2, 2, 2])[which])


@pytest.mark.parametrize("window", [2**32 + 3, sys.maxsize])
def test_a_huge_local_window_sees_everything(window):
    tensors, whole = (
        inputs("BMHK", 3),
        PADDED[0].from_seqlens([1] * 3, PADDING, LENGTHS, device=CPU),
    )
    causal = biases.BlockDiagonalCausalLocalAttentionPaddedKeysMask
    for bias in (
        whole.make_local_attention(window, 0),
        causal.from_seqlens_local([1] * 3, PADDING, LENGTHS, window).to(CPU),
    ):
        out = memory_efficient_attention_forward(*tensors, bias)
        assert_close(out, materialized(*tensors, whole))


@pytest.mark.parametrize("bias", [None, biases.LowerTriangularFromBottomRightMask()])
def test_plain_batches(bias):
    check(inputs("shared", 4, 19, batch=2), bias)


def test_a_shared_cache_is_passed_once_and_not_copied(monkeypatch):
    seen = []
    monkeypatch.setattr(ad, "split_k", lambda q, k, v, **options: seen.append(k) or q)
    q, k, v = inputs("shared", 3)
    bias = PADDED[1].from_seqlens([1, 1, 1], PADDING, LENGTHS, device=CPU)
    memory_efficient_attention_forward(q, k, v, bias)
    assert (seen[0].shape, seen[0].data_ptr()) == ((3, 2, PADDING, D), k.data_ptr())


def test_reads_the_lengths_tensor_and_no_padding(compiled):
    q, k, v = inputs("BMHK", 3)
    bias = PADDED[1].from_seqlens([1, 1, 1], PADDING, list(LENGTHS), device=CPU)
    function = compiled(memory_efficient_attention_forward)
    assert_close(function(q, k, v, bias), materialized(q, k, v, bias))
    bias.k_seqinfo.from_seqlens_padded_inplace([9, 2, 30])
    expected = materialized(q, k, v, bias)
    k[:, 9:PADDING] = v[:, 9:PADDING] = torch.nan
    assert_close(function(q, k, v, bias), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": 0.1}, "`p` is"),
        ({"op": fmha.triton_splitk.FwOp}, "`op` is"),
        ({"output_dtype": torch.float64}, "`output_dtype` is"),
        ({"attn_bias": biases.LowerTriangularMask()}, "is a LowerTriangularMask"),
        ({"attn_bias": torch.zeros(1, 3, 3, 96)}, "is a Tensor"),
        ({"attn_bias": PADDED[0].from_seqlens([1, 1], PADDING, [1, 1])}, "describes a batch"),
        ({"attn_bias": PADDED[0].from_seqlens([1] * 3, 16, [1] * 3)}, "3 x 16 keys"),
    ],
)
def test_refuses(options, message):
    with pytest.raises(ad.InvalidInputError, match=message):
        memory_efficient_attention_forward(*inputs("BMHK", 3), **options)
