"""The second kernel of `split_k`: the merge of a lane's parts, in a fixed order."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from attn_dispatch_triton.split_k.addresses import lse_offsets, note_of, part_of, row_offsets
from attn_dispatch_triton.split_k.fp8 import head_scale
from attn_dispatch_triton.split_k.softmax import LOG2_E, finish, rebase

OUTPUT_SCALARS = (
    *("out_batch", "out_head", "out_query", "v_scale_stride"),
    *("kv_heads", "group", "queries", "programs", "splits"),
)


@triton.jit(
    do_not_specialize=[*OUTPUT_SCALARS, "tile_rows"], do_not_specialize_on_alignment=["v_scales"]
)
def merge_parts(
    workspace, v_scales, out, lse, out_batch, out_head, out_query, v_scale_stride,
    kv_heads, group, queries, programs, splits, tile_rows,
    VALUE_SIZE: tl.constexpr, ALIGN: tl.constexpr, BALANCED: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_V: tl.constexpr, PARTS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Merges CHANNELS channels of one row: of a lane, or if BALANCED of a program's open lane."""
    rows = group * queries
    owner, row = tl.program_id(0) // rows, tl.program_id(0) % rows
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    if OVERLAP:
        gdc_wait()
    lane, parts = owner, splits
    if BALANCED:
        note = note_of(workspace, owner, programs, row // tile_rows, rows, BLOCK_V)
        lane, parts = tl.load(note), tl.load(note + 1)
    # Applied last, since a scaled sum can overflow where the scaled mean does not.
    v_scale = head_scale(v_scales, lane % kv_heads, v_scale_stride)

    largest, weight = float("-inf"), 0.0
    acc = tl.zeros([CHANNELS], tl.float32)
    for first in range(0, parts, PARTS):
        index = first + tl.arange(0, PARTS)
        slot = (
            2 * (owner + index) + (index == 0).to(tl.int32) if BALANCED else owner * parts + index
        )
        part = part_of(workspace, slot, row, rows, BLOCK_V)
        outputs = tl.load(part[:, None] + channel[None, :], (index < parts)[:, None], 0.0)
        maxima = tl.load(part + BLOCK_V, index < parts, float("-inf"))
        sums = tl.load(part + BLOCK_V + 1, index < parts, 0.0)
        largest, factor, weights = rebase(largest, maxima, 0, LOG2_E)
        weight = weight * factor + tl.sum(weights * sums)
        acc = acc * factor + tl.sum(weights[:, None] * outputs, 0)

    if parts > 0:
        normaliser, row_lse = finish(largest, weight)
        head, strides = lane % kv_heads * group + row % group, (out_batch, out_head, out_query)
        at = row_offsets(lane // kv_heads, head, row // group, strides, ALIGN)
        tl.store(out + at + channel, acc * normaliser * v_scale, channel < VALUE_SIZE)
        tl.store(lse + lse_offsets(lane, row, group, queries), row_lse, tl.program_id(1) == 0)
