"""The adapter's lists, slots and results, on the stand-in library."""

import pytest
import torch
from cudnn_cases import run_widened

import attn_dispatch as ad
from attn_dispatch.plugin import schedules
from attn_dispatch.testing import Maker
from attn_dispatch_cudnn import layout, lists, patterns

MAKE = Maker(torch.bfloat16, "cpu")


@pytest.mark.parametrize(
    ("architecture", "op", "case"),
    [
        ("sm_90", "block_sparse", "variable_sizes"),
        ("sm_90", "block_sparse", "grouped_shared_mask"),
        ("sm_90", "block_sparse", "channels_outside"),
        ("sm_90", "sliding_tile", "text_first"),
        ("sm_100", "block_sparse", "uneven_rows"),
        ("sm_100", "block_sparse", "short_blocks_128"),
        ("sm_100", "sliding_tile", "heads_inside"),
        ("sm_100", "sliding_tile", "full_windows_padded_text"),
        ("sm_110", "block_sparse", "short_blocks_128"),
        ("sm_120", "block_sparse", "misaligned"),
    ],
)
def test_conformance(card, architecture, op, case):
    stand_in = card(architecture)
    trains = architecture != "sm_120"
    outcome = run_widened(op, case, "cpu", "backward" if trains else "forward")
    assert outcome.status == "interpreted", outcome.reason
    assert any("dq_tensor" in keywords for _, keywords in stand_in.calls) == trains


def normalized(op, tokens, keys=None, **options):
    qkv = MAKE.qkv(2, 2, tokens, 1, kv_length=keys)
    args = ad.explain(op, **qkv, **options).problem.args
    given = {n: t for n, t in options.items() if isinstance(t, torch.Tensor)}
    return args._replace(**qkv, **given)


def video(canvas, tile, window, order, text=0, **options):
    tokens = canvas[0] * canvas[1] * canvas[2] + text
    options |= {"canvas": canvas, "tile": tile, "window": window, "order": order}
    return normalized("sliding_tile", tokens, **options)


@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize(
    "args",
    [
        video((4, 8, 40), (2, 8, 8), [(1, 1, 3), (2, 1, 1)], "tile"),
        video((2, 8, 24), (2, 8, 8), (1, 1, 1), "tile", 128, text_first=True),
        video((5, 9, 29), (4, 8, 8), (1, 1, 3), "raster"),
        video((3, 17, 9), (2, 8, 8), (1, 1, 2), "raster", 150, text_len=MAKE.ints([-3, 999])),
        video((1, 9, 33), (7, 8, 16), (1, 1, 1), "raster", 70, text_first=True),
        normalized(
            "block_sparse",
            300,
            700,
            block_size=256,
            block_mask=MAKE.chance(2, 1, 2, 3, p=0.7),
            kv_block_sizes=MAKE.ints([[0, 129, 256], [999, -(2**63), 64]], torch.int64),
        ),
        normalized(
            "block_sparse",
            256,
            block_size=128,
            block_mask=MAKE.chance(1, 2, 2, 2, p=0.8),
            kv_block_sizes=MAKE.ints([[-5, 70], [300, 1]]).T,
        ),
    ],
)
def test_the_blocks_show_each_query_its_keys(args, block):
    blocks = layout.in_blocks(args, block)
    pattern = patterns.describe(args, blocks)
    queries, keys = args.q.shape[2], args.k.shape[2]
    rows, columns = torch.arange(queries), torch.arange(keys)
    if pattern.tokens is not None:
        assert len(pattern.tokens) == blocks.key_blocks * block
        tokens, rows = (part[-keys:] for part in pattern.tokens.sort())
        assert torch.equal(tokens, columns) and (pattern.tokens >= 0).sum() == keys
        columns = rows
    seen = pattern.chosen[:, :, rows // block // pattern.span][
        ..., columns // block // pattern.span
    ]
    if pattern.sizes is not None:
        assert pattern.sizes.is_contiguous()
        seen = seen & (columns % block < pattern.sizes[:, None, None, columns // block])
    assert not (seen ^ schedules.visible(args, torch.arange(queries))).any()
    assert pattern.chosen.sum(3).max() <= blocks.capacity


def test_lists_ascend_and_leave_out_blocks_without_keys(card):
    columns = lists.BLOCKS_AT_ONCE + 9
    chosen = MAKE.chance(1, 1, columns, 2).mT
    chosen[0, 0, 1] = False
    sizes = MAKE.chance(2, columns).int()
    blocks = layout.Layout(64, 2, columns, columns, short_blocks=True)
    found, counts = lists.build(patterns.Pattern(chosen, 1, sizes), blocks, 2, 1)
    for entry in range(2):
        wanted = (chosen[0, 0, 0] & (sizes[entry] > 0)).nonzero()[:, 0].tolist()
        assert counts[entry, 0].tolist() == [len(wanted), 0]
        assert found[entry, 0, 0, : len(wanted)].tolist() == wanted


@pytest.mark.parametrize(("kv_heads", "heads_inside"), [(1, False), (2, True)])
def test_dense_tensors_in_whole_blocks_are_not_copied(card, kv_heads, heads_inside):
    stand_in, qkv = card("sm_100"), list(MAKE.qkv(1, 2, 64, 128, kv_heads=kv_heads).values())
    if heads_inside:
        qkv = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in qkv]
    ad.call("block_sparse", *qkv, torch.ones(1, 1, 1, dtype=torch.bool))
    [(tensors, _)] = stand_in.calls
    assert [t.data_ptr() for t in tensors] == [t.data_ptr() for t in qkv]


def test_a_backward_by_hand_runs_in_inference_mode(card):
    card("sm_90")
    with torch.inference_mode():
        call = MAKE.qkv(1, 1, 64, 128) | {"block_mask": torch.ones(1, 1, 1, dtype=torch.bool)}
        out, lse = ad.call("block_sparse", **call, return_lse=True, backend="cudnn")
        call |= {"out": out, "lse": lse, "backend": "cudnn"}
        *_, grad_v = ad.backward("block_sparse", torch.ones_like(out), **call)
    assert abs(grad_v.float().sum(2) - 64).max() < 0.5
