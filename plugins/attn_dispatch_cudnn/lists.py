"""Turns a pattern into the library's lists: for each query block, the key blocks that it sees."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_dispatch_cudnn.layout import Layout
from attn_dispatch_cudnn.patterns import Pattern

BLOCKS_AT_ONCE = 512


@triton.jit(
    do_not_specialize=[
        "heads",
        "query_blocks",
        "key_blocks",
        "capacity",
        "entry_stride",
        "head_stride",
        "row_stride",
        "sizes_stride",
    ]
)
def _list_blocks(
    chosen,
    sizes,
    lists,
    counts,
    heads,
    query_blocks,
    key_blocks,
    capacity,
    span,
    entry_stride,
    head_stride,
    row_stride,
    column_stride,
    sizes_stride,
    STEP: tl.constexpr,
):
    number = tl.program_id(0).to(tl.int64)
    entry, head = number // query_blocks // heads, number // query_blocks % heads
    chosen += entry * entry_stride + head * head_stride + number % query_blocks // span * row_stride
    count = tl.zeros((), tl.int32)
    for start in range(0, key_blocks, STEP):
        blocks = start + tl.arange(0, STEP)
        columns = (blocks // span).to(tl.int64)
        seen = tl.load(chosen + columns * column_stride, blocks < key_blocks, other=0) != 0
        if sizes is not None:  # The library must not meet a block without keys.
            seen &= tl.load(sizes + entry * sizes_stride + blocks, blocks < key_blocks, other=0) > 0
        place = count + tl.cumsum(seen.to(tl.int32), 0) - 1
        tl.store(lists + number * capacity + place, blocks, seen)
        count += tl.sum(seen.to(tl.int32), 0)
    tl.store(counts + number, count)


def build(pattern: Pattern, layout: Layout, batch: int, heads: int) -> tuple[Tensor, Tensor]:
    """The lists, ascending and unwritten past their ends, and their lengths."""
    chosen, sizes = pattern.chosen.expand(batch, heads, -1, -1), pattern.sizes
    counts = chosen.new_empty((batch, heads, layout.query_blocks), dtype=torch.int32)
    lists = counts.new_empty((*counts.shape, layout.capacity))
    _list_blocks[(counts.numel(),)](
        chosen,
        sizes,
        lists,
        counts,
        heads,
        layout.query_blocks,
        layout.key_blocks,
        layout.capacity,
        pattern.span,
        *chosen.stride(),
        0 if sizes is None or len(sizes) == 1 else sizes.stride(0),
        STEP=BLOCKS_AT_ONCE,
    )
    return lists, counts
