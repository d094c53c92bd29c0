"""The two steps of `top_blocks` as Triton kernels: one read of the tokens, and no sort."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_KEY_BLOCKS = 1 << 14
"""A row of scores stays in registers."""

_TOKENS, _COLUMNS = 32, 128
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit(do_not_specialize=["heads", "length", "blocks", "sizes_batch", "sizes_block"])
def _means_kernel(
    x,
    sizes,
    means,
    heads,
    length,
    blocks,
    block_size,
    x_batch,
    x_head,
    x_token,
    x_channel,
    sizes_batch,
    sizes_block,
    HEAD_SIZE: tl.constexpr,
    SKIPS_NAN: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    # Columns run over the channels of all heads. A program is one warp, so it needs no barrier.
    program, spans = tl.program_id(0), tl.cdiv(heads * HEAD_SIZE, COLUMNS)
    block, batch = (
        (program // spans % blocks).to(tl.int64),
        (program // spans // blocks).to(tl.int64),
    )
    columns = program % spans * COLUMNS + tl.arange(0, COLUMNS)
    head, channel = (columns // HEAD_SIZE).to(tl.int64), (columns % HEAD_SIZE).to(tl.int64)
    first = block * block_size
    count = tl.minimum(length - first, block_size)
    if sizes is not None:
        count = tl.minimum(count, tl.load(sizes + batch * sizes_batch + block * sizes_block))
    count = tl.maximum(count, 0).to(tl.int32)
    source = x + batch * x_batch + (head * x_head + channel * x_channel)[None, :]

    sums = tl.zeros((COLUMNS,), tl.float32)
    counted = tl.zeros((COLUMNS,), tl.int32) + count
    for start in range(0, count, TOKENS):
        tokens = (start + tl.arange(0, TOKENS))[:, None]
        present = (tokens < count) & (head < heads)[None, :]
        values = tl.load(source + (first + tokens) * x_token, present, other=0).to(tl.float32)
        if SKIPS_NAN:
            counted -= tl.sum((values != values).to(tl.int32), 0)
            values = tl.where(values == values, values, 0)
        sums += tl.sum(values, 0)
    target = means + ((batch * heads + head) * blocks + block) * HEAD_SIZE + channel
    tl.store(target, sums / tl.maximum(counted, 1), head < heads)


@triton.jit(do_not_specialize=["heads", "rows", "sizes_batch", "sizes_block"])
def _keep_best_kernel(
    products,
    sizes,
    mask,
    heads,
    rows,
    blocks,
    mask_head,
    sizes_batch,
    sizes_block,
    scale,
    goal,
    BY_WEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    plane, row = program // rows, program % rows
    columns = tl.arange(0, WIDTH)
    valid = columns < blocks
    scores = tl.load(products + program * blocks + columns, valid, other=0) * scale
    if sizes is not None:
        own_sizes = sizes + plane // heads * sizes_batch + columns * sizes_block
        valid &= tl.load(own_sizes, valid, other=0) > 0
    scores = tl.where(scores == scores, scores, _LARGEST)
    scores = tl.minimum(tl.maximum(scores, -_LARGEST), _LARGEST)
    if BY_WEIGHT:
        highest = tl.max(tl.where(valid, scores, -_LARGEST))
        weights = tl.where(valid, tl.exp(scores - highest), 0)
        goal = tl.maximum(goal * tl.sum(weights), 1)  # The best block weighs 1, and always stays.
    else:
        weights = valid.to(tl.float32)

    # Integers in the scores' order. Bit by bit, find the highest that the goal still reaches.
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    ranks = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    last = tl.where(tl.sum(tl.where(ranks >= 0, weights, 0)) >= goal, 0, -0x80000000).to(tl.int32)
    for bit in range(31):
        trial = last | (0x40000000 >> bit)
        last = tl.where(tl.sum(tl.where(ranks >= trial, weights, 0)) >= goal, trial, last)

    above = tl.sum(tl.where(ranks > last, weights, 0))
    tied = tl.where(ranks == last, weights, 0)
    kept = (ranks > last) | ((ranks == last) & (above + (tl.cumsum(tied, 0) - tied) < goal))
    tl.store(mask + plane * mask_head + row * blocks + columns, kept & valid, columns < blocks)


def _strides(sizes: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if sizes is None else sizes.stride()


def block_means(
    x: Tensor, sizes: Tensor | None, block_size: int, dtype: torch.dtype, *, skips_nan: bool
) -> Tensor:
    batch, heads, length, head_size = x.shape
    blocks = triton.cdiv(length, block_size)
    means = x.new_empty(batch, heads, blocks, head_size, dtype=dtype)
    with torch.cuda.device_of(x):
        _means_kernel[(batch * blocks * triton.cdiv(heads * head_size, _COLUMNS),)](
            *(x, sizes, means, heads, length, blocks, block_size, *x.stride(), *_strides(sizes)),
            HEAD_SIZE=head_size,
            SKIPS_NAN=skips_nan,
            TOKENS=_TOKENS,
            COLUMNS=_COLUMNS,
            num_warps=1,
        )
    return means


def keep_best(
    products: Tensor,
    scale: float,
    kv_sizes: Tensor | None,
    top_k: int | None,
    top_p: float | None,
    mask: Tensor,
) -> None:
    batch, heads, rows, blocks = products.shape
    width = max(32, triton.next_power_of_2(blocks))
    with torch.cuda.device_of(products):
        _keep_best_kernel[(batch * heads * rows,)](
            *(products, kv_sizes, mask, heads, rows, blocks, mask.stride(1), *_strides(kv_sizes)),
            scale=float(scale),
            goal=float(top_k or 0) if top_p is None else top_p,
            BY_WEIGHT=top_p is not None,
            WIDTH=width,
            num_warps=max(1, width // 1024),  # Within one warp, a sum needs no barrier.
        )
