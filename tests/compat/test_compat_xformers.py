import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch as ad
from attn_dispatch.compat import xformers
from attn_dispatch.compat.xformers import (
    memory_efficient_attention_forward,
    memory_efficient_attention_partial,
    merge_attentions,
)

fmha = pytest.importorskip("xformers.ops.fmha")
biases = fmha.attn_bias

CPU = torch.device("cpu")
LENGTHS, PADDING, PAGE, D = [5, 32, 17], 32, 16, 32
PADDED = [biases.BlockDiagonalPaddedKeysMask, biases.BlockDiagonalCausalWithOffsetPaddedKeysMask]
PAGED = [
    biases.PagedBlockDiagonalPaddedKeysMask,
    biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask,
]
GAPPY = [biases.BlockDiagonalGappyKeysMask, biases.BlockDiagonalCausalWithOffsetGappyKeysMask]
PAGED_GAPPY = [
    biases.PagedBlockDiagonalGappyKeysMask,
    biases.PagedBlockDiagonalCausalWithOffsetGappyKeysMask,
]


def inputs(layout, queries, keys=3 * PADDING, batch=1, device="cpu"):
    heads = {"BMK": (), "BMHK": (3,), "BMGHK": (2, 3), "shared": (2, 3), "one head": (3,)}[layout]
    stored = (*heads[:-1], 1) if layout in ("shared", "one head") else heads
    k, v = torch.randn(2, batch, keys, *stored, D, device=device).expand(2, batch, keys, *heads, D)
    return torch.randn(batch, queries, *heads, D, device=device), k, v


def scores_of(q, k, bias, scale=None):
    if isinstance(bias, biases.AttentionBias):
        bias = bias.materialize((q.shape[1], k.shape[1]), device=q.device)
    products = q.movedim(1, -2).double() @ k.movedim(1, -1).double()
    return products * (scale or D**-0.5) + (0 if bias is None else bias)


def materialized(q, k, v, bias, scale=None):
    weights = scores_of(q, k, bias, scale).softmax(-1).nan_to_num()
    return (weights @ v.movedim(1, -2).double()).movedim(-2, 1).to(q.dtype)


def check(tensors, bias, **options):
    expected = materialized(*tensors, bias, **options)
    assert_close(memory_efficient_attention_forward(*tensors, bias, **options), expected)
    out, lse = memory_efficient_attention_partial(*tensors, bias, **options)
    assert_close(out, expected)
    expected = scores_of(*tensors[:2], bias, **options).logsumexp(-1).float()
    assert_close(lse, expected[:, None] if out.ndim == 3 else expected)


@pytest.mark.parametrize("name", xformers.__all__)
def test_signature(name, signature_of):
    assert signature_of(getattr(xformers, name)) == signature_of(getattr(fmha, name))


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


@pytest.mark.parametrize("layout", ["BMHK", "shared"])
@pytest.mark.parametrize("queries", [[1, 1, 1], [2, 4, 1]])
@pytest.mark.parametrize("kind", GAPPY)
def test_gappy_keys_in_any_order_and_shared(kind, queries, layout):
    bias = kind.from_seqlens(queries, [70, 3, 9, 96], [5, 40, 0], device=CPU)
    check(inputs(layout, sum(queries)), bias)


@pytest.mark.parametrize("queries", [[1, 1, 1], [2, 4, 1]])
@pytest.mark.parametrize("which", [0, 1])
def test_paged_gappy_keys(which, queries):
    table, lengths = torch.randperm(6).view(3, 2).int(), [5, 13, 20]
    kind, tensors = PAGED_GAPPY[which], inputs("shared", sum(queries))
    unpaged = GAPPY[which].from_seqlens(queries, [0, 51, 71, 96], lengths, device=CPU)
    check(tensors, unpaged.make_paged(table, PAGE, PADDING, kind))


@pytest.mark.parametrize("queries", [[1, 1, 1], [4, 4, 4], [2, 7, 1]])
@pytest.mark.parametrize("reach", [(0, 0), (7, 0), (8, 2), (0, 1), (3, 50)])
def test_local_windows(reach, queries):
    tensors = inputs("shared", sum(queries))
    whole = PADDED[0].from_seqlens(queries, PADDING, LENGTHS, device=CPU)
    check(tensors, whole.make_local_attention(*reach))
    causal = biases.BlockDiagonalCausalLocalAttentionPaddedKeysMask
    check(tensors, causal.from_seqlens_local(queries, PADDING, LENGTHS, reach[0] + 1).to(CPU))


@pytest.mark.parametrize("queries", [[1, 1, 1], [2, 4, 1]])
def test_a_negative_window_is_no_limit_on_the_right_and_refused_on_the_left(queries):
    tensors = inputs("BMHK", sum(queries))
    local = PADDED[0].from_seqlens(queries, PADDING, LENGTHS, device=CPU).make_local_attention
    out = memory_efficient_attention_forward(*tensors, local(3, -1))
    assert_close(out, materialized(*tensors, local(3, PADDING)))
    with pytest.raises(ad.InvalidInputError, match="-1 earlier keys"):
        memory_efficient_attention_forward(*tensors, local(-1, 0))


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


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize(
    "bias",
    [
        None,
        biases.LowerTriangularMask(),
        biases.LowerTriangularFromBottomRightMask(),
        biases.LowerTriangularFromBottomRightLocalAttentionMask(5),
        biases.LocalAttentionFromBottomRightMask(5, 2),
        biases.LocalAttentionFromBottomRightMask(50, 0),
        biases.LocalAttentionFromBottomRightMask(50, 1),
    ],
)
def test_plain_batches(bias, queries):
    check(inputs("shared", queries, 19, batch=2), bias)


@pytest.mark.parametrize(
    ("layout", "stored"),
    [
        ("BMK", (2,)),
        ("BMHK", (2, 3)),
        ("BMHK", (1, 1)),
        *(("shared", stored) for stored in [(2, 2, 3), (1, 2, 1), (2, 1, 3), (1, 1, 1)]),
    ],
)
def test_tensor_biases(layout, stored):
    tensors = inputs(layout, 4, 19, batch=2)
    bias = torch.randn(*stored, 4, 19).masked_fill(torch.rand(4, 19) < 0.3, -torch.inf)
    check(tensors, bias)
    expanded = bias.expand(2, *tensors[0].shape[2:-1], 4, 19)
    check(tensors, expanded)
    check(tensors, biases.LowerTriangularMaskWithTensorBias(expanded))


def test_a_bias_of_four_axes_serves_every_group():
    tensors, bias = inputs("shared", 4, 19, batch=2), torch.randn(2, 3, 4, 19)
    out = memory_efficient_attention_forward(*tensors, bias)
    assert_close(out, materialized(*tensors, bias[:, None]))


def test_values_of_another_head_size():
    q, k, v = inputs("shared", 7)
    check((q, k, v[..., :16]), PADDED[1].from_seqlens([2, 4, 1], PADDING, LENGTHS, device=CPU))


@pytest.mark.parametrize(
    ("op", "splits"),
    [
        (fmha.triton_splitk.FwOp, None),
        (fmha.triton_splitk.FwOp_S1, 1),
        (fmha.triton_splitk.FwOp_Map[48], 48),
        (type("Tuned", (fmha.triton_splitk.FwOp_S2,), {"NUM_WARPS": 8}), 2),
        (fmha.ck_splitk.FwOp_S4, 4),
    ],
)
def test_a_split_k_op_sets_the_splits(op, splits, monkeypatch, compiled):
    tensors = inputs("BMHK", 1)
    expected = materialized(*tensors, None)
    assert_close(compiled(memory_efficient_attention_forward)(*tensors, op=op), expected)
    monkeypatch.setattr(ad, "split_k", mock.Mock(wraps=ad.split_k))
    assert_close(memory_efficient_attention_partial(*tensors, op=(op, None))[0], expected)
    assert ad.split_k.call_args.kwargs["num_splits"] == splits


@pytest.mark.parametrize("stack", [list, torch.stack])
@pytest.mark.parametrize("layout", ["BMHK", "shared"])
def test_a_shared_prefix_merges_with_each_sequence_s_own_keys(layout, stack):
    tensors = inputs(layout, 3)
    prefix = PADDED[0].from_seqlens([2, 1], PADDING, [10, 0], device=CPU)
    own = GAPPY[0].from_seqlens([1, 1, 1], [10, 40, 70, 96], [5, 0, 26], device=CPU)
    parts = [memory_efficient_attention_partial(*tensors, bias) for bias in (prefix, own)]
    outs, lses = map(stack, zip(*parts, strict=True))
    out, lse = merge_attentions(outs, lses)
    both = own.materialize((3, 96))
    both[:2, :10] = 0
    assert_close(out, materialized(*tensors, both))
    assert_close(lse, scores_of(*tensors[:2], both).logsumexp(-1).float())
    assert_close(merge_attentions(outs, lses, False, torch.float16), (out.half(), None))


def test_merging_is_differentiable():
    outs, lses = torch.randn(2, 1, 3, 2, 4).double(), torch.randn(2, 1, 2, 3).double()
    assert torch.autograd.gradcheck(merge_attentions, [t.requires_grad_() for t in (outs, lses)])


@pytest.mark.parametrize("lses", [[], [torch.zeros(1, 3, 2)], torch.zeros(2, 1, 2, 3)])
def test_merging_refuses_parts_that_do_not_match(lses):
    with pytest.raises(ad.InvalidInputError, match="`attn_split` and `lse_split` have parts"):
        merge_attentions([torch.zeros(1, 3, 2, 4)], lses)


def test_output_dtypes():
    tensors = [tensor.bfloat16() for tensor in inputs("BMHK", 1)]
    out = memory_efficient_attention_forward(*tensors)
    assert out.dtype == torch.bfloat16
    assert_close(memory_efficient_attention_partial(*tensors)[0], out.float())
    wide = memory_efficient_attention_forward(*tensors, output_dtype=torch.float64)
    assert_close(wide, out.double())


@pytest.mark.parametrize("width", [D // 8 + 1, D // 4])
def test_refuses_packed_caches_by_name(width):
    cache = torch.zeros(1, 8, 3, width, dtype=torch.int32)
    with pytest.raises(ad.InvalidInputError, match="packed int4 and row-wise fp8"):
        memory_efficient_attention_forward(torch.zeros(1, 1, 3, D), cache, cache)


def test_refuses_a_triangle_that_is_taller_than_wide():
    with pytest.raises(ad.InvalidInputError, match="no more queries than keys"):
        memory_efficient_attention_forward(*inputs("BMHK", 3, 2), biases.LowerTriangularMask())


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
        ({"op": fmha.cutlass.FwOp}, "`op` is cutlassF"),
        ({"output_dtype": torch.int8}, "`output_dtype` is"),
        ({"attn_bias": biases.BlockDiagonalMask.from_seqlens([3])}, "is a BlockDiagonalMask"),
        ({"attn_bias": torch.zeros(1, 3, 3, 95)}, "expected a float tensor of shape"),
        ({"attn_bias": torch.ones(1, 3, 3, 96).bool()}, "is torch.bool"),
        ({"attn_bias": GAPPY[0].from_seqlens([3], [0, 97], [5])}, "97 keys"),
        ({"attn_bias": PADDED[0].from_seqlens([1] * 2, 48, [1] * 2)}, "with 2 queries"),
        ({"attn_bias": PADDED[0].from_seqlens([1, 1], PADDING, [1, 1])}, "describes a batch"),
        ({"attn_bias": PADDED[0].from_seqlens([1] * 3, 16, [1] * 3)}, "3 x 16 keys"),
    ],
)
def test_refuses(options, message):
    with pytest.raises(ad.InvalidInputError, match=message):
        memory_efficient_attention_forward(*inputs("BMHK", 3), **options)
